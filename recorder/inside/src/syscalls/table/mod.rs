//! A row for every system call, by family. A call with no row is denied.

mod denied;
mod files;
mod network;
mod process;

use super::row::Row;

const NUMBERS: usize = 512;

static BY_NUMBER: [Option<&Row>; NUMBERS] = {
    let families = [files::ROWS, network::ROWS, process::ROWS, denied::ROWS];
    let (mut table, mut family) = ([None; NUMBERS], 0);
    while family < families.len() {
        let mut index = 0;
        while index < families[family].len() {
            let row = &families[family][index];
            assert!(table[row.number as usize].is_none(), "a call has two rows");
            table[row.number as usize] = Some(row);
            index += 1;
        }
        family += 1;
    }
    table
};

/// The kernel looks at the low half of `rax` only.
#[inline]
pub fn find(number: u64) -> Option<&'static Row> {
    *BY_NUMBER.get(number as u32 as usize)?
}

#[cfg(test)]
mod tests {
    use pinball_engine::sys::Sysno;

    use super::super::row::Len;
    use super::*;

    fn capacities(number: Sysno, given: [u64; 6]) -> Vec<(u8, u64)> {
        let outputs = find(number as u64).unwrap().outputs();
        let stated = |address: pinball_guest::GuestAddr| address.0 as u32 + 1;
        outputs
            .map(|it| (it.argument, it.length.capacity(it.argument.into(), &given, stated)))
            .collect()
    }

    #[test]
    fn buffers_have_the_sizes_that_the_kernel_gives_them() {
        assert_eq!(capacities(Sysno::read, [0, 0, 1 << 33, 0, 0, 0]), [(1, 1 << 33)]);
        assert_eq!(capacities(Sysno::fstat, [0; 6]), [(1, 144)]);
        assert_eq!(capacities(Sysno::poll, [0, 3, 0, 0, 0, 0]), [(0, 24)]);
        assert_eq!(capacities(Sysno::epoll_wait, [0, 0, 1 << 32 | 5, 0, 0, 0]), [(1, 60)]);
        assert_eq!(capacities(Sysno::msgrcv, [0, 0, 100, 0, 0, 0]), [(1, 108)]);
        assert_eq!(capacities(Sysno::accept, [0, 0, 15, 0, 0, 0]), [(1, 16), (2, 4)]);
        assert_eq!(
            capacities(Sysno::select, [65, 0, 0, 0, 0, 0]),
            [(1, 16), (2, 16), (3, 16), (4, 16)]
        );
    }

    #[test]
    fn every_row_names_only_arguments_that_its_call_has() {
        for row in BY_NUMBER.iter().flatten() {
            let mut named: Vec<_> = [row.changes, row.path, row.mask, row.receive_flags]
                .into_iter()
                .flatten()
                .collect();
            named.extend(row.input.iter().flat_map(|&(pointer, length, _)| [pointer, length]));
            named.extend(row.gathers.map(|list| list + 1));
            for output in row.outputs() {
                named.extend([
                    output.argument,
                    match output.length {
                        Len::Counted(at, ..) | Len::Returned(at, ..) | Len::Stated(at) => at,
                        Len::Polled | Len::Scattered => output.argument + 1,
                        Len::Fixed(_) | Len::DescriptorSet => 0,
                    },
                ]);
            }
            assert!(named.iter().all(|&at| at < row.arity), "{}", row.number);
            // No argument can make a size overflow.
            capacities(row.number, [u64::MAX - 1; 6]);
        }
    }
}
