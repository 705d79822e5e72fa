use crate::{Lsn, Malformed};

/// Microseconds from the Unix epoch to Postgres's, 2000-01-01.
pub(crate) const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// Reads big-endian fields off a slice. Each read names its field for the error.
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, length: usize, field: &'static str) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed(field))
    }

    #[inline]
    fn array<const N: usize>(&mut self, field: &'static str) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed(field))?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub(crate) fn u8(&mut self, field: &'static str) -> Result<u8, Malformed> {
        self.array(field).map(u8::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self, field: &'static str) -> Result<u16, Malformed> {
        self.array(field).map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self, field: &'static str) -> Result<u32, Malformed> {
        self.array(field).map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn lsn(&mut self, field: &'static str) -> Result<Lsn, Malformed> {
        self.array(field).map(u64::from_be_bytes).map(Lsn)
    }

    /// A timestamp, as microseconds since the Unix epoch.
    #[inline]
    pub(crate) fn time(&mut self, field: &'static str) -> Result<i64, Malformed> {
        Ok(i64::from_be_bytes(self.array(field)?).saturating_add(POSTGRES_EPOCH))
    }

    /// Bytes preceded by their 32-bit length.
    #[inline]
    pub(crate) fn counted(&mut self, field: &'static str) -> Result<&'a [u8], Malformed> {
        let length = self.u32(field)?;
        self.bytes(length as usize, field)
    }

    /// Bytes ended by a zero.
    pub(crate) fn terminated(&mut self, field: &'static str) -> Result<&'a [u8], Malformed> {
        let length = memchr::memchr(0, self.0).ok_or(Malformed(field))?;
        Ok(&self.bytes(length + 1, field)?[..length])
    }

    pub(crate) fn name(&mut self, field: &'static str) -> Result<&'a str, Malformed> {
        str::from_utf8(self.terminated(field)?).map_err(|_| Malformed(field))
    }

    #[inline]
    pub(crate) fn end(self, field: &'static str) -> Result<(), Malformed> {
        if self.0.is_empty() { Ok(()) } else { Err(Malformed(field)) }
    }
}
