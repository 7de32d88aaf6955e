//! Reads the guest's memory, and tells the bytes that the pinball holds from those that it lacks.
//!
//! A pinball stores only the memory that its program used. The sandbox has zeros in place of the
//! rest, which no reader may mistake for the program's data.

use std::ops::Range;

use pinball_format::event::Source;
use pinball_format::text::escape;
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use pinball_protocol::{Content, MOST_BYTES_AT_ONCE, Reply, Request};

use super::{Session, out_of_turn};
use crate::Symbols;
use crate::{Error, Recording};

/// Ranges of memory that no event has written since they were mapped from a file or left out.
pub(crate) type Unwritten = Vec<(Range<GuestAddr>, Content)>;

/// Why a guest's memory cannot be read. It displays as the cause, then the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The program has nothing at this address.
    #[error("nothing is mapped at {0:#x}")]
    Unmapped(u64),
    /// The address lies in a program or library, in a part that the pinball lacks.
    #[error(
        "memory at {address:#x} cannot be read: that part of {} was not stored, since it was never \
         used; record with --whole-files, and cut regions with --fat",
        escape(.path)
    )]
    #[non_exhaustive]
    FileNotStored {
        /// The first byte that is missing.
        address: u64,
        /// The file's path when it was recorded.
        path: String,
    },
    /// The address lies in a mapped data file or in shared memory, where the program has seen no data.
    #[error(
        "memory at {0:#x} cannot be read: of a mapped data file or shared memory, only the data that \
         the program has read so far is stored; look at a later point"
    )]
    NotSeen(u64),
    /// The pinball is a region, which never uses this address.
    #[error(
        "memory at {0:#x} cannot be read: it was not stored, since this region never uses it; cut \
         the region with --fat"
    )]
    NotInRegion(u64),
    /// The replay is not waiting, or has failed.
    #[error("memory can be read only while the replay waits at a function of `Wants::stops`")]
    NotStopped,
}

impl Session {
    /// Reads guest memory, whatever its protection, and returns how many bytes could be read.
    pub fn read_memory(&mut self, address: GuestAddr, buffer: &mut [u8]) -> Result<usize, Error> {
        Ok(self.read_known(address, buffer)?.0)
    }

    /// As [`Self::read_memory`], with the reason if the bytes fall short.
    pub fn read_known(
        &mut self,
        address: GuestAddr,
        buffer: &mut [u8],
    ) -> Result<(usize, Option<ReadError>), Error> {
        let (mapped, unwritten) = self.read_mapped(address, buffer)?;
        for (part, content) in unwritten {
            let missing = match content {
                Content::Object(source) => first_hole(self.recording(), &part, source)?,
                Content::File => {
                    self.first_blank_page(&part)?.map(|at| (at, ReadError::NotSeen(at.0)))
                }
                Content::LeftOut => Some((part.start, ReadError::NotInRegion(part.start.0))),
            };
            if let Some((at, why)) = missing {
                return Ok((
                    at.offset_from(address).unwrap_or(0).min(mapped as u64) as usize,
                    Some(why),
                ));
            }
        }
        let end = address.wrapping_add(mapped as u64);
        Ok((mapped, (mapped < buffer.len()).then_some(ReadError::Unmapped(end.0))))
    }

    /// Reads what the sandbox has. Returns how much is mapped, and which parts of that may be wrong.
    pub(crate) fn read_mapped(
        &mut self,
        address: GuestAddr,
        buffer: &mut [u8],
    ) -> Result<(usize, Unwritten), Error> {
        let (mut done, mut all_unwritten) = (0, Vec::new());
        for part in buffer.chunks_mut(MOST_BYTES_AT_ONCE) {
            let start = address.wrapping_add(done as u64);
            let Reply::Memory(bytes, unwritten) =
                self.ask(&Request::ReadMemory(start.span(part.len() as u64)))?
            else {
                return out_of_turn();
            };
            part.get_mut(..bytes.len()).map_or_else(out_of_turn, Ok)?.copy_from_slice(bytes);
            let read = start.span(bytes.len() as u64);
            let clipped = unwritten.into_iter().map(|(it, of)| (overlap(&it, &read), of));
            all_unwritten.extend(clipped.filter(|(it, _)| !it.is_empty()));
            done += bytes.len();
            if bytes.len() < part.len() {
                break;
            }
        }
        Ok((done, all_unwritten))
    }

    /// The first address of `part` whose whole page is zeros. Any other page has been logged, or
    /// written by the guest.
    fn first_blank_page(&mut self, part: &Range<GuestAddr>) -> Result<Option<GuestAddr>, Error> {
        let mut bytes = [0; PAGE as usize];
        for page in part.pages().steps(PAGE) {
            self.read_mapped(page, &mut bytes)?;
            if bytes.iter().all(|&byte| byte == 0) {
                return Ok(Some(page.max(part.start)));
            }
        }
        Ok(None)
    }

    /// All memory that the pinball may lack at the present moment.
    pub(crate) fn unwritten(&mut self) -> Result<Unwritten, Error> {
        let Reply::Unwritten(all) = self.ask(&Request::Unwritten)? else { return out_of_turn() };
        Ok(all)
    }

    /// The files that are mapped now.
    pub fn symbols(&mut self) -> Result<Symbols, Error> {
        let mut symbols = self.recording().symbols();
        self.update_symbols(&mut symbols)?;
        Ok(symbols)
    }

    /// Makes `symbols` show what is mapped now. It keeps the files that it has read.
    pub fn update_symbols(&mut self, symbols: &mut Symbols) -> Result<(), Error> {
        symbols.unmap(0..u64::MAX);
        for mapping in self.mappings()? {
            if let Some(source) = mapping.source.filter(|_| !mapping.name.is_empty()) {
                let path = String::from_utf8_lossy(&mapping.name);
                symbols.map(mapping.range.range(), source.object, &path, source.offset);
            }
        }
        Ok(())
    }
}

/// The first address of `part`, which shows `source`, that the page store lacks. The zeros after
/// the end of a file are real.
fn first_hole(
    recording: &Recording,
    part: &Range<GuestAddr>,
    Source { object, offset }: Source,
) -> Result<Option<(GuestAddr, ReadError)>, Error> {
    let pages = recording.pinball().pages()?;
    let Some(file) = pages.object(object) else { return Ok(None) };
    let end = offset.saturating_add(part.length()).min(file.size);
    Ok(pages.first_gap(object, offset..end).map(|gap| {
        let (at, path) = (part.start + (gap - offset), String::from_utf8_lossy(&file.path).into());
        (at, ReadError::FileNotStored { address: at.0, path })
    }))
}
