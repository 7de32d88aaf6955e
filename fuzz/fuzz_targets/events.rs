//! Any bytes as the events of up to four streams, through the writer and back.
#![no_main]

libfuzzer_sys::fuzz_target!(|streams: [&[u8]; 4]| {
    let (_root, dir, mut writer) = pinball_fuzz::begin();
    for (stream, bytes) in (0..).zip(streams) {
        let mut rest = bytes;
        while let Ok((event, length)) = pinball_format::wire::decode(rest) {
            let _ = writer.append(stream, &event);
            rest = &rest[length..];
        }
    }
    let _ = writer.finish(None);
    pinball_fuzz::read_all(&dir);
});
