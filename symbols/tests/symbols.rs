use std::cell::Cell;
use std::fs;
use std::process::Command;

use object::{Object, ObjectSection};
use pinball_symbols::{AddressSpace, Image};

fn library(flags: &[&str]) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/library.cpp");
    fs::write(dir.path().join("versions"), "V1 { global: *; };").unwrap();
    let mut compiler = Command::new("g++");
    compiler.current_dir(&dir).args(["-shared", "-fPIC", "-Wl,--version-script=versions", source]);
    assert!(compiler.args(flags).status().unwrap().success());
    fs::read(dir.path().join("a.out")).unwrap()
}

fn image(bytes: Vec<u8>) -> Image {
    Image::parse("lib.so", bytes).unwrap()
}

fn name_at(image: &Image, address: u64) -> &str {
    image.functions()[image.function_at(address).unwrap()].name()
}

fn address(image: &Image, name: &str) -> u64 {
    let found = image.find(name);
    assert_eq!(found.len(), 1, "{name}");
    found[0].address
}

#[test]
fn every_spelling_of_a_name_finds_its_function() {
    let image = image(library(&[]));
    let twice = "unsigned long shapes::twice<unsigned long>(unsigned long)";
    for (asked, shown) in [
        ("f", "f"),
        ("__f_alias", "f"),
        ("f@V1", "f"),
        ("f@@V1", "f"),
        ("hidden", "hidden"),
        ("_ZN6shapes4areaEi", "shapes::area(int)"),
        ("shapes::area(int,int)", "shapes::area(int, int)"),
        ("shapes::twice", twice),
        ("shapes::twice<unsigned long>", twice),
        ("shapes::Box::operator()", "shapes::Box::operator()(int) const"),
        ("puts@plt", "puts@plt"),
    ] {
        assert_eq!(name_at(&image, address(&image, asked) + 1), shown);
    }
    let counts =
        ["shapes::area", "area", "::area", "f@V2", "puts"].map(|name| image.find(name).len());
    assert_eq!(counts, [2, 2, 0, 0, 0]);
}

#[test]
fn a_name_may_have_gdbs_quotes_file_and_label() {
    let image = image(library(&["-g"]));
    let hidden = address(&image, "hidden");
    for name in ["'hidden'", "*hidden", "library.cpp:hidden", "'tests/library.cpp':'hidden'"] {
        assert_eq!(address(&image, name), hidden);
    }
    let label = address(&image, "library.cpp:clamp:done");
    assert_eq!(image.line_at(label).unwrap().line, 21);
    assert!(image.is_of(label, "library.cpp:clamp") && !image.is_of(label, "other.cpp:clamp"));
    assert!(image.find("other.cpp:hidden").is_empty() && image.find("hidden:done").is_empty());
}

#[test]
fn lines_come_from_plain_and_compressed_dwarf() {
    for flag in ["-gz=none", "-gz=zlib"] {
        let image = image(library(&["-g", flag]));
        let line = image.line_at(address(&image, "hidden")).unwrap();
        assert!(line.file.ends_with("library.cpp") && line.line == 14, "{line:?}");
    }
}

#[test]
fn a_stripped_image_falls_back_on_dynamic_symbols_and_unwind_tables() {
    let hidden = address(&image(library(&[])), "hidden");
    let stripped = image(library(&["-s"]));
    assert_eq!(name_at(&stripped, address(&stripped, "f") + 1), "f");
    let name = format!("lib.so+{hidden:#x}");
    assert_eq!(name_at(&stripped, hidden + 5), name);
    assert_eq!(address(&stripped, &name), hidden);
}

#[test]
fn a_separate_debug_file_is_used_only_if_it_is_the_right_one() {
    let dir = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(&dir).status().unwrap().success()
        );
    };
    let open = |name| {
        let path = dir.path().join(name);
        Image::parse(path.to_str().unwrap(), fs::read(&path).unwrap()).unwrap()
    };
    fs::write(dir.path().join("whole"), library(&["-g"])).unwrap();
    shell(
        "objcopy --only-keep-debug whole lib.debug; objcopy -S --add-gnu-debuglink=lib.debug whole linked
        objcopy -g lib.debug mini; xz mini; objcopy -S --add-section .gnu_debugdata=mini.xz whole packed",
    );
    let (hidden, linked) = (address(&open("whole"), "hidden"), open("linked"));
    assert_eq!((address(&linked, "hidden"), linked.line_at(hidden).unwrap().line), (hidden, 14));
    assert_eq!(name_at(&open("packed"), hidden), "hidden");
    shell("echo >> lib.debug");
    assert!(open("linked").find("hidden").is_empty());
}

#[test]
fn stubs_keep_their_names_when_their_code_is_a_hole() {
    for flag in ["-Wl,-z,lazy", "-Wl,-z,now", "-Wl,-z,ibtplt"] {
        let bytes = library(&[flag]);
        let mut holed = bytes.clone();
        for section in object::File::parse(&*bytes).unwrap().sections() {
            if section.kind() == object::SectionKind::Text {
                let (offset, size) = section.file_range().unwrap();
                holed[offset as usize..][..size as usize].fill(0);
            }
        }
        let (whole, holed) = (image(bytes), image(holed));
        for name in ["puts@plt", "putchar@plt"] {
            assert_eq!(address(&holed, name), address(&whole, name), "{flag}");
        }
    }
}

#[test]
fn a_library_that_takes_anothers_place_gets_its_own_names() {
    let (bytes, loads) = (library(&[]), Cell::new(0));
    let mut space = AddressSpace::new(|&key: &u32| {
        loads.set(loads.get() + 1);
        (key == 1).then(|| bytes.clone())
    });
    space.map(0x10000..0x14000, 1, "/lib/one.so", 0);
    assert_eq!(loads.get(), 0);
    let f = space.find("f")[0].address;
    let location = space.locate(f + 3).unwrap();
    assert_eq!(
        (location.image.name(), location.function.name(), location.offset),
        ("one.so", "f", 3)
    );
    let id = location.id;

    space.unmap(0x10000..0x11000);
    assert_eq!(space.locate(f).unwrap().id, id);
    space.map(0x10000..0x14000, 2, "/lib/two.so", 0);
    assert_eq!(space.locate(f).unwrap().function.name(), "two.so+0x0");
    assert_eq!((space.entry(id).function.name(), space.find("f").len()), ("f", 0));

    space.map(0x20000..0x24000, 1, "/lib/one.so", 0);
    space.remap(0x20000..0x24000, 0x30000..0x34000);
    assert_eq!(space.locate(f + 0x20000).unwrap().id, id);
    assert!(space.locate(f + 0x10000).is_none());
    assert_eq!(loads.get(), 2);
}

#[test]
fn this_process_is_named_from_its_own_maps() {
    let mut space = AddressSpace::new(|path: &String| fs::read(path).ok());
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let fields: Vec<_> = line.split([' ', '-']).collect();
        let offset = line.split(' ').nth(2).unwrap();
        if let Some(path) = line.find('/').map(|start| &line[start..]) {
            space.map(hex(fields[0])..hex(fields[1]), path.to_owned(), path, hex(offset));
        }
    }
    let own = this_process_is_named_from_its_own_maps as fn() as usize as u64;
    let name = "symbols::this_process_is_named_from_its_own_maps";
    assert_eq!(space.locate(own).unwrap().function.name(), name);
    assert_eq!(space.find(name).iter().map(|entry| entry.address).collect::<Vec<_>>(), [own]);
    assert!(space.find("strlen").iter().any(|entry| entry.is_resolver));
}

#[test]
fn damage_to_any_word_loses_names_at_most() {
    let bytes = library(&["-g"]);
    let mut named = 0;
    for offset in (0..bytes.len() - 8).step_by(8) {
        let mut damaged = bytes.clone();
        damaged[offset..][..8].fill(0xff);
        let Ok(image) = Image::parse("lib.so", damaged) else { continue };
        for entry in image.find("f") {
            image.line_at(entry.address);
            named += usize::from(image.function_at(entry.address).is_some());
        }
    }
    assert!(named > bytes.len() / 9);
}
