#!/usr/bin/env python3
"""Real programs with seeded inputs, for tests and benchmarks. See README.md."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import inputs

PACKAGES = """
bzip2 calculix-ccx default-jdk-headless gcc gfortran git gnugo golang-go hmmer libc6-dev
libquantum-dev make nodejs perl pocketsphinx pocketsphinx-en-us povray python3
sqlite3 x264 xz-utils zstd
"""

PROGRAMS = Path(__file__).resolve().parent / "programs"
# Debian's programs only: a version manager's shim would be measured instead.
SYSTEM_PATH = "/usr/bin:/bin:/usr/games"
BASE_ENV = {"PATH": SYSTEM_PATH, "LC_ALL": "C", "TZ": "UTC"}
LOADER = "/lib64/ld-linux-x86-64.so.2"

Workload = dict[str, object]


def resolve(command: str) -> list[str]:
    """Split a command line, and give a system program its full path."""
    program, *arguments = shlex.split(command)
    found = program if "/" in program else shutil.which(program, path=SYSTEM_PATH)
    if found is None:
        raise SystemExit(f"{program} is missing: install `workloads.py packages`")
    return [found, *arguments]


def build(directory: Path, command: str) -> str:
    """Run one preparation step and return what it prints."""
    return subprocess.check_output(
        resolve(command), cwd=directory, env=os.environ | BASE_ENV, text=True
    ).strip()


def folder(root: Path, name: str, *sources: str) -> Path:
    """Make a working directory that holds the named files of programs/."""
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    for source in sources:
        shutil.copyfile(PROGRAMS / source, directory / source)
    return directory


def workload(
    directory: Path,
    command: str,
    *,
    outputs: Sequence[str] = (),
    stdin: str | None = None,
    env: dict[str, str] | None = None,
    stable_stdout: bool = True,
    jit: bool = False,
) -> Workload:
    """Describe a command that runs in `directory`, and is named after it."""
    entry: Workload = {
        "name": directory.name,
        "class": directory.parent.name,
        "argv": resolve(command),
        "cwd": f"{directory.parent.name}/{directory.name}",
        "env": BASE_ENV | (env or {}),
        "outputs": list(outputs),
        "stable_stdout": stable_stdout,
    }
    if stdin:
        entry["stdin"] = stdin
    if jit:
        entry["jit"] = True
    return entry


def cpu(root: Path, text: bytes) -> Iterator[Workload]:
    """One process, one thread, few system calls."""
    here = folder(root, "calculix", "inline_threads.c")
    (here / "beam.inp").write_text(inputs.beam(length=30, side=4))
    build(here, "gcc -O2 -shared -fPIC inline_threads.c -o inline_threads.so")
    yield workload(
        here,
        f"{LOADER} --preload ./inline_threads.so {resolve('ccx')[0]} -i beam",
        env={"OMP_NUM_THREADS": "1"},
        outputs=["beam.dat"],
        stable_stdout=False,
    )

    here = folder(root, "hmmer")
    family, database = inputs.proteins(sequences=800)
    (here / "family.afa").write_text(family)
    (here / "database.fa").write_text(database)
    build(here, "hmmbuild --cpu 0 --amino --informat afa family.hmm family.afa")
    yield workload(
        here,
        "hmmsearch --cpu 0 --max --noali -A hits.sto family.hmm database.fa",
        outputs=["hits.sto"],
        stable_stdout=False,
    )

    here = folder(root, "libquantum", "shor.c")
    build(here, "gcc -O2 -fopenmp shor.c -o shor -lquantum -lm")
    yield workload(here, "./shor 187 25", env={"OMP_NUM_THREADS": "1"})

    here = folder(root, "h264")
    (here / "clip.y4m").write_bytes(inputs.video(frames=50))
    yield workload(
        here,
        "x264 --threads 1 --preset slower --cpu-independent --no-progress"
        " --crf 20 -o clip.264 clip.y4m",
        outputs=["clip.264"],
    )

    here = folder(root, "sphinx")
    inputs.speech(here / "speech.wav", syllables=8)
    yield workload(here, "pocketsphinx_continuous -infile speech.wav -time yes -logfn /dev/null")

    here = folder(root, "weather", "weather.f90")
    build(here, "gfortran -O2 weather.f90 -o weather")
    yield workload(here, "./weather 600")

    here = folder(root, "bzip2")
    (here / "text").write_bytes(text)
    yield workload(here, "bzip2 -9 -k -f -v text", outputs=["text.bz2"])

    here = folder(root, "perl", "concordance.pl")
    (here / "text").write_bytes(text[:1_400_000])
    yield workload(here, "perl concordance.pl text", env={"PERL_HASH_SEED": "1"})

    here = folder(root, "gcc")
    (here / "unit.c").write_text(inputs.c_unit("unit", functions=75))
    cc1 = build(here, "gcc -print-prog-name=cc1")
    yield workload(here, f"{cc1} -quiet -O2 unit.c -o unit.s", outputs=["unit.s"])

    here = folder(root, "gnugo")
    moves = "genmove black\ngenmove white\n" * 6
    (here / "game.gtp").write_text(f"boardsize 13\n{moves}showboard\nquit\n")
    yield workload(here, "gnugo --mode gtp --seed 1 --level 10", stdin="game.gtp")

    here = folder(root, "python", "mixed.py")
    (here / "text").write_bytes(text[:2_000_000])
    yield workload(here, "python3 mixed.py text", env={"PYTHONHASHSEED": "1"})

    here = folder(root, "sqlite", "orders.sql")
    yield workload(here, "sqlite3 -bail :memory:", stdin="orders.sql")


def syscalls(root: Path, text: bytes) -> Iterator[Workload]:
    """One process, one thread, most of the time in or around the kernel."""
    inputs.tree(root / "tree", text, files=5000)

    here = folder(root, "find")
    yield workload(here, f"find {'../tree ' * 80} -type f -size +505c -printf '%s %P\\n'")

    here = folder(root, "tar")
    yield workload(
        here,
        "tar -cf tree.tar -b 1 --sort=name --mtime=@0 --numeric-owner --totals"
        f" --hard-dereference -C .. {'tree ' * 16}",
        outputs=["tree.tar"],
    )

    here = folder(root, "sqlite-disk")
    (here / "ledger.sql").write_text(inputs.ledger(transactions=13000))
    yield workload(here, "sqlite3 -bail", stdin="ledger.sql", outputs=["ledger.db"])

    here = folder(root, "dd")
    (here / "text").write_bytes(text)
    yield workload(here, "dd if=text of=copy bs=16 count=700000 status=noxfer", outputs=["copy"])

    here = folder(root, "clock", "latency.py")
    yield workload(here, "python3 latency.py 4000000")


def threads(root: Path, text: bytes) -> Iterator[Workload]:
    """One process, several threads."""
    here = folder(root, "povray", "scene.pov")
    yield workload(here, "povray scene.pov +W360 +H270 +WT4 +FB -D -V", outputs=["scene.bmp"])

    here = folder(root, "xz")
    (here / "text").write_bytes(text[:3_000_000])
    yield workload(here, "xz -T4 --block-size=256KiB -k -f text", outputs=["text.xz"])

    here = folder(root, "zstd")
    (here / "text").write_bytes(text)
    yield workload(here, "zstd -T4 -12 -B1M -f --no-progress text", outputs=["text.zst"])

    here = folder(root, "openmp", "weather.f90")
    build(here, "gfortran -O2 -fopenmp weather.f90 -o weather")
    yield workload(here, "./weather 600", env={"OMP_NUM_THREADS": "4"})

    here = folder(root, "node", "search.js")
    (here / "text").write_bytes(text[:4_000_000])
    yield workload(here, "node search.js text", jit=True)

    here = folder(root, "java", "Routes.java")
    build(here, "javac Routes.java")
    yield workload(here, "java -Xmx512m -XX:+UseG1GC -cp . Routes", jit=True)


def contention(root: Path, _: bytes) -> Iterator[Workload]:
    """Threads that fight over memory."""
    for kind in ("lock", "false-sharing"):
        here = folder(root, kind, "contend.c")
        build(here, "gcc -O2 -pthread contend.c -o contend")
        yield workload(here, f"./contend {kind} 6000000")


def processes(root: Path, text: bytes) -> Iterator[Workload]:
    """Trees of processes."""
    here = folder(root, "make", "Makefile")
    inputs.c_project(here, units=24)
    yield workload(here, "make -s -B -j2", outputs=["program"])

    here = folder(root, "pipeline", "pipeline.sh")
    (here / "text").write_bytes(text)
    yield workload(here, "sh pipeline.sh", outputs=["counts.gz"])

    here = folder(root, "git", "history.sh")
    inputs.tree(here / "tree", text, files=400)
    yield workload(here, "sh history.sh 60")


def builds(root: Path, _: bytes) -> Iterator[Workload]:
    """The tests of a small package, with its build: large programs that each run briefly."""
    here = folder(root, "go-test", "primes.go", "primes_test.go")
    (here / "go.mod").write_text("module primes\n")
    # The standard library stays built. The constant changes, so the package does not.
    edit = 'echo "package primes; const stamp = $$" > stamp.go'
    command = f"sh -c '{edit}; GOCACHE=$PWD/built GOPATH=$PWD/path exec go test'"
    build(here, command)
    yield workload(here, command, stable_stdout=False)

    here = folder(root, "cargo-test", "primes.rs")
    package = '[package]\nname = "primes"\nedition = "2021"\n[lib]\npath = "primes.rs"\n'
    (here / "Cargo.toml").write_text(package + "[workspace]\n")
    tools = Path(subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip(), "bin")
    command = "sh -c 'rm -rf target; exec cargo test --offline --quiet'"
    yield workload(here, command, env={"PATH": f"{tools}:{SYSTEM_PATH}"}, stable_stdout=False)


def growth(root: Path, _: bytes) -> Iterator[Workload]:
    """Many of one thing, and ten times as many."""
    counts = {"shared": 3000, "files": 3000, "threads": 5000, "processes": 500}
    counts |= {"reads": 200, "rereads": 200}
    here = folder(root, "shared", "growth.c")
    build(here, "gcc -O2 -pthread growth.c -o growth")
    build(here, "./growth reads 1")
    for kind, count in counts.items():
        for size in (count * 10, count * 100):
            yield workload(here, f"./growth {kind} {size}") | {"name": f"{kind}-{size}"}

    here = folder(root, "small", "growth.c")
    build(here, "gcc -O2 -pthread growth.c -o growth")
    build(here, "./growth small 30000")
    for size in (30_000, 300_000):
        yield workload(here, f"./growth small {size}") | {"name": f"small-{size}"}


def startup(root: Path, text: bytes) -> Iterator[Workload]:
    """Programs that end almost at once: all their code is cold."""
    yield workload(folder(root, "true"), "/bin/true")

    here = folder(root, "ls")
    for number in range(50):
        (here / f"file{number:02}").write_bytes(text[: number * 100])
    yield workload(here, "ls -l")

    yield workload(folder(root, "python-start"), "python3 -c pass")


def prepare(root: Path) -> None:
    text = inputs.prose(size=13_000_000)
    entries = [
        entry
        for group in (cpu, syscalls, threads, contention, processes, builds, growth, startup)
        for entry in group(root / group.__name__, text)
    ]
    (root / "workloads.json").write_text(json.dumps(entries, indent=2) + "\n")
    print(f"{len(entries)} workloads in {root / 'workloads.json'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("packages", help="print the Debian packages needed")
    preparer = commands.add_parser("prepare", help="write inputs and DIR/workloads.json")
    preparer.add_argument("directory", metavar="DIR", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "packages":
        print(*PACKAGES.split())
    else:
        prepare(arguments.directory)


if __name__ == "__main__":
    main()
