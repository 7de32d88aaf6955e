use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use pinball_files::{Compression, Compressor, Limits, OutputFile, read_text, write_file};
use tempfile::tempdir;

fn write(path: &Path, bytes: &[u8]) {
    write_file(path, |out| bytes.chunks(100_001).try_for_each(|part| out.write_all(part))).unwrap();
}

/// These decoders, like ChampSim's, stop at the end of the first stream.
#[test]
fn compressed_output_is_one_stream() {
    let dir = tempdir().unwrap();
    let long = Vec::from_iter((0..2_200_000u32).map(|n| (n / 4).wrapping_mul(n / 4096 + 1) as u8));
    for ending in ["xz", "gz", "bz2", "zst", "raw"] {
        for data in [&long[..], &[]] {
            let path = dir.path().join("trace").with_extension(ending);
            write(&path, data);
            let stored = &fs::read(&path).unwrap()[..];
            let mut decoder: Box<dyn Read> = match ending {
                "xz" => Box::new(liblzma::read::XzDecoder::new(stored)),
                "gz" => Box::new(flate2::read::GzDecoder::new(stored)),
                "bz2" => Box::new(bzip2::read::BzDecoder::new(stored)),
                "zst" => Box::new(zstd::Decoder::new(stored).unwrap()),
                _ => Box::new(stored),
            };
            let mut decoded = Vec::new();
            decoder.read_to_end(&mut decoded).unwrap();
            assert!(decoded == data, "{ending}, {} bytes", data.len());
        }
    }
}

#[test]
fn a_full_disk_is_an_error_in_every_format_and_giving_up_is_none() {
    use Compression::*;
    for compression in [None, Xz, Gzip, Bzip2, Zstd] {
        let start = || Compressor::new(File::create("/dev/full").unwrap(), compression).unwrap();
        let mut out = start();
        let error = out.write_all(b"record").and_then(|()| out.finish()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull, "{compression:?}");
        drop(start());
    }
}

#[test]
fn every_way_to_save_a_text_reads_the_same() {
    let dir = tempdir().unwrap();
    let utf16 = Vec::from_iter("\u{feff}é\r\n\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for saved in
        ["é\n\nb\n".as_bytes(), "\u{feff}é\r\n\r\nb".as_bytes(), "é\r\rb\r".as_bytes(), &utf16]
    {
        for name in ["t", "t.xz", "t.gz", "t.bz2", "t.zst"] {
            write(&dir.path().join(name), saved);
            assert_eq!(read_text(&dir.path().join(name), Limits::SMALL).unwrap(), "é\n\nb\n");
        }
    }
}

#[test]
fn a_cut_or_oversized_file_is_refused() {
    let dir = tempdir().unwrap();
    let text = "0123456789\n".repeat(1000);
    for name in ["t.xz", "t.gz", "t.bz2", "t.zst"] {
        let path = dir.path().join(name);
        write(&path, text.as_bytes());
        for (limits, cause) in [
            (Limits { line_bytes: 9, ..Limits::SMALL }, "a line is over the limit of 9 B"),
            (Limits { lines: 999, ..Limits::SMALL }, "999 lines"),
            (Limits { bytes: 1000, ..Limits::SMALL }, "the limit of 1000 B"),
            (Limits { expansion: 10, ..Limits::SMALL }, "10 times its size"),
        ] {
            assert!(read_text(&path, limits).unwrap_err().to_string().contains(cause), "{cause}");
        }
        let stored = fs::read(&path).unwrap();
        fs::write(&path, &stored[..stored.len() - 5]).unwrap();
        assert!(read_text(&path, Limits::SMALL).unwrap_err().to_string().contains("cut short"));
    }
}

#[test]
fn a_result_is_private_and_replaces_its_file_only_when_it_is_whole() {
    let dir = tempdir().unwrap();
    let (file, link) = (dir.path().join("file"), dir.path().join("link"));
    fs::write(&file, "old").unwrap();
    symlink("file", &link).unwrap();
    let mut out = OutputFile::create(&link).unwrap();
    out.write_all(b"half").and_then(|()| out.flush()).unwrap();
    drop(out);
    assert_eq!(fs::read(&file).unwrap(), b"old");
    write(&link, b"new");
    assert!(link.is_symlink() && fs::read(&file).unwrap() == b"new");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}
