/// Users' bytes as one line that is safe in a log, in a comment or on a terminal.
pub fn printable(bytes: &(impl AsRef<[u8]> + ?Sized)) -> String {
    let mut line = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() {
                true => line.extend(character.escape_default()),
                false => line.push(character),
            }
        }
        line.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_and_stray_bytes_are_escaped() {
        assert_eq!(super::printable(b"caf\xc3\xa9\n\x1b[0m\xff"), r"café\n\u{1b}[0m\xff");
    }
}
