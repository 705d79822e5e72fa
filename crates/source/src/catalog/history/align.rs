//! Works out which of a table's columns a row holds.
//!
//! The log describes a row by the names and types that its columns had at the time, and does not give their
//! numbers. A name may be one that the relay never saw, if the column was renamed twice while it was away.
//! But Postgres lists columns in the order of their numbers, and leaves out only those that were dropped,
//! generated or not yet added. So this is an alignment of two sequences, scored by what is known of each column.

use outboxd_router::Column;

use super::History;

const IMPOSSIBLE: i32 = i32::MIN / 2;

pub(super) fn align(history: &History, row: &[Column]) -> Vec<Option<usize>> {
    let by_name: Vec<_> = row.iter().map(|column| history.find(&column.name)).collect();
    let by_order = by_order(history, row);
    let is_named = |(column, place): &(&Column, &Option<usize>)| {
        place.is_some_and(|place| history.columns[place].was_called(&column.name))
    };
    // The order says nothing where a partition has its own, or a publication lists only some columns.
    let is_in_order = row.iter().zip(&by_order).filter(is_named).count() >= by_name.iter().flatten().count();
    if is_in_order { by_order } else { by_name }
}

/// `None` for a column on which the best alignments disagree, or about which nothing fits but its place.
fn by_order(history: &History, row: &[Column]) -> Vec<Option<usize>> {
    let known = &history.columns;
    let (rows, width) = (row.len(), known.len());
    let may_be_absent = |place: usize| known[place].name().is_none() || known[place].was_generated;
    let is_named = |index: usize, place: usize| known[place].was_called(&row[index].name);
    // When a history begins, a dropped column may have had any type.
    let is_typed = |index: usize, place: usize| match &known[place].types[..] {
        [] => history.initial == 0,
        types => types.contains(&row[index].type_oid),
    };
    let score = |index, place| {
        let was_always_there = place < history.initial && !may_be_absent(place);
        8 * i32::from(was_always_there)
            + 4 * i32::from(is_named(index, place))
            + i32::from(is_typed(index, place))
    };
    let skip = |place, score| if may_be_absent(place) { score } else { IMPOSSIBLE };

    // The best scores for the columns before `index` among those before `place`, and for the rest of each.
    let mut before = vec![vec![IMPOSSIBLE; width + 1]; rows + 1];
    let mut after = before.clone();
    before[0][0] = 0;
    after[rows].fill(0);
    for index in 0..rows {
        for place in 0..width {
            before[index][place + 1] = before[index][place + 1].max(skip(place, before[index][place]));
            before[index + 1][place + 1] = before[index][place] + score(index, place);
        }
    }
    for index in (0..rows).rev() {
        for place in (0..width).rev() {
            let taken = score(index, place) + after[index + 1][place + 1];
            after[index][place] = taken.max(skip(place, after[index][place + 1]));
        }
    }

    let best = after[0][0];
    let place_of = |index: usize| {
        let total = |place: usize| before[index][place] + score(index, place) + after[index + 1][place + 1];
        let places: Vec<_> = (0..width).filter(|place| best >= 0 && total(*place) == best).collect();
        match places[..] {
            [place] if known[place].name().is_some() && is_typed(index, place) => Some(place),
            _ => places.into_iter().rfind(|place| is_named(index, *place)),
        }
    };
    (0..rows).map(place_of).collect()
}
