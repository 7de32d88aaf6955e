"""Input generators. Each has its own seed, so changing one changes no other."""

import itertools
import math
import random
import struct
import wave
from pathlib import Path


def prose(size: int) -> bytes:
    """Sentences of made-up words with Zipf frequencies and recurring phrases."""
    rng = random.Random("prose")
    syllables = [c + v for c in "bcdfghklmnprstvw" for v in ("a", "e", "i", "o", "un", "er")]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(30_000)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    phrases = [
        " ".join(rng.choices(words, cum_weights=zipf, k=rng.randint(1, 5))) for _ in range(100_000)
    ]
    text = bytearray()
    while len(text) < size:
        first, second, third = rng.choices(phrases, k=3)
        text += f"{first.capitalize()} {second}, {third} {rng.randrange(2000)}.\n".encode()
    return bytes(text[:size])


def tree(root: Path, text: bytes, files: int) -> None:
    """Small files, ten to a directory, two levels deep."""
    rng = random.Random("tree")
    for number in range(files):
        directory = root / f"d{number // 100:02}" / f"d{number // 10 % 10}"
        directory.mkdir(parents=True, exist_ok=True)
        start = rng.randrange(len(text) - 512)
        (directory / f"f{number}.txt").write_bytes(text[start : start + rng.randint(50, 512)])


def beam(length: int, side: int) -> str:
    """A CalculiX deck: a steel cantilever of brick elements, bent until it yields."""

    def node(x: int, y: int, z: int) -> int:
        return 1 + (x * (side + 1) + y) * (side + 1) + z

    section = list(itertools.product(range(side + 1), repeat=2))
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    lines = ["*NODE, NSET=NALL"]
    lines += [f"{node(x, y, z)}, {x}, {y}, {z}" for x in range(length + 1) for y, z in section]
    lines.append("*ELEMENT, TYPE=C3D8, ELSET=EALL")
    cells = itertools.product(range(length), range(side), range(side))
    for number, (x, y, z) in enumerate(cells, 1):
        nodes = [node(x + dx, y + dy, z + dz) for dz in (0, 1) for dx, dy in corners]
        lines.append(", ".join(map(str, [number, *nodes])))
    for name, x in (("ROOT", 0), ("TIP", length)):
        lines += [f"*NSET, NSET={name}", *(f"{node(x, y, z)}," for y, z in section)]
    lines.append(f"""\
*MATERIAL, NAME=STEEL
*ELASTIC
210000, 0.3
*PLASTIC
400, 0
900, 0.1
*SOLID SECTION, ELSET=EALL, MATERIAL=STEEL
*BOUNDARY
ROOT, 1, 3
*STEP, NLGEOM
*STATIC
0.1, 1, 0.001, 0.1
*BOUNDARY
TIP, 3, 3, {length / 40}
*NODE PRINT, NSET=TIP
U, RF
*END STEP
""")
    return "\n".join(lines)


def proteins(sequences: int) -> tuple[str, str]:
    """An aligned protein family, and a database where one entry in 50 is a relative."""
    rng = random.Random("proteins")
    acids = "ACDEFGHIKLMNPQRSTVWY"
    ancestor = rng.choices(acids, k=300)

    def relative(distance: float) -> str:
        return "".join(rng.choice(acids) if rng.random() < distance else a for a in ancestor)

    def entry(number: int) -> str:
        flank = "".join(rng.choices(acids, k=rng.randint(100, 600)))
        return flank + relative(0.6) if number % 50 == 0 else flank

    family = "".join(f">member{n}\n{relative(0.35)}\n" for n in range(40))
    return family, "".join(f">protein{n}\n{entry(n)}\n" for n in range(sequences))


def video(frames: int, width: int = 352, height: int = 288) -> bytes:
    """YUV4MPEG: a textured landscape whose rows pan and ripple at different speeds."""
    rng = random.Random("video")

    def shade(x: int, y: int) -> int:
        hills = 50 * math.sin(x / 23 + 3 * math.sin(y / 31)) + 30 * math.cos(x * y / 2900)
        return int(120 + hills) + (x // 24 + y // 24) % 2 * 15 + rng.randrange(12)

    rows = [bytes(shade(x, y) for x in range(2 * width)) for y in range(2 * height)]
    clip = bytearray(f"YUV4MPEG2 W{width} H{height} F25:1 Ip A1:1 C420\n".encode())
    for frame in range(frames):
        clip += b"FRAME\n"
        for step, top in ((1, 0), (2, 40), (2, 90)):
            for y in range(0, height, step):
                left = int(frame * (1 + y // 96) + 4 * math.sin(y / 17 + frame / 5)) % width
                clip += rows[(top + y + frame // 2) % len(rows)][left : left + width : step]
    return bytes(clip)


def speech(path: Path, syllables: int, rate: int = 16_000) -> None:
    """Babble from a formant synthesiser: a hiss, then a glide between two vowels."""
    rng = random.Random("speech")
    vowels = [(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480)]
    samples = [0.0] * (rate // 2)
    for _ in range(syllables):
        samples += [rng.gauss(0, 0.03) for _ in range(rng.randint(300, 1200))]
        count, period = rng.randint(2500, 4500), rng.randint(110, 150)
        sound = [float(n % period == 0) for n in range(count)]
        for start, end in zip(rng.choice(vowels), rng.choice(vowels), strict=True):
            last = before = 0.0
            for n, value in enumerate(sound):
                angle = math.tau * (start + (end - start) * n / count) / rate
                last, before = value + 1.96 * math.cos(angle) * last - 0.9604 * before, last
                sound[n] = last
        peak = max(map(abs, sound))
        samples += [s / peak * math.sin(math.pi * n / count) for n, s in enumerate(sound)]
    samples += [0.0] * (rate // 2)
    levels = [round(12_000 * s + rng.gauss(0, 10)) for s in samples]
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        out.writeframes(struct.pack(f"<{len(levels)}h", *levels))


def c_unit(name: str, functions: int) -> str:
    """C without headers: loops, switches and calls. Defines `unsigned name(unsigned)`."""
    rng = random.Random(name)

    def expression(depth: int) -> str:
        if depth == 0:
            return rng.choice(["a", "b", "c", "table[a & 255]", f"{rng.randint(1, 999)}u"])
        return f"({expression(depth - 1)} {rng.choice('+-*^|&')} {expression(depth - 1)})"

    def statement(depth: int) -> str:
        kind = rng.choice(["if", "for", "switch", "store", "set"]) if depth else "set"
        if kind == "if":
            then, otherwise = block(depth - 1), block(depth - 1)
            return f"if ({expression(1)} > {expression(1)}) {then} else {otherwise}"
        if kind == "for":
            return f"for (unsigned i = b & 15; i; i--) {{ c += table[i]; {block(depth - 1)} }}"
        if kind == "switch":
            cases = "".join(f"case {n}: {statement(depth - 1)} break;\n" for n in range(5))
            return f"switch (c & 7) {{\n{cases}}}"
        if kind == "store":
            return f"table[{expression(1)} & 255] = {expression(2)};"
        return f"{rng.choice('abc')} += {expression(2)};"

    def block(depth: int) -> str:
        return "{\n" + "\n".join(statement(depth) for _ in range(2)) + "\n}"

    parts = ["static unsigned table[256];"]
    for n in range(functions):
        result = f"{name}_{n - 1}(a ^ c, b + 1) + c" if n else "a ^ b ^ c"
        parts.append(
            f"unsigned {name}_{n}(unsigned a, unsigned b) {{\n"
            f"unsigned c = {n};\n{block(3)}\nreturn {result};\n}}"
        )
    parts.append(f"unsigned {name}(unsigned x) {{ return {name}_{functions - 1}(x, 1); }}\n")
    return "\n".join(parts)


def c_project(root: Path, units: int) -> None:
    """Small C files, and a main.c that calls each and prints the result."""
    names = [f"unit{n}" for n in range(units)]
    for name in names:
        (root / f"{name}.c").write_text("#include <stdlib.h>\n" + c_unit(name, functions=3))
    declarations = "".join(f"unsigned {name}(unsigned);\n" for name in names)
    calls = "".join(f"    x += {name}(x);\n" for name in names)
    (root / "main.c").write_text(
        f"#include <stdio.h>\n{declarations}int main(void) {{\n    unsigned x = 1;\n"
        f'{calls}    printf("checksum %08x\\n", x);\n}}\n'
    )


def ledger(transactions: int) -> str:
    """A sqlite3 script: transfers between accounts, one transaction each, never synced."""
    rng = random.Random("ledger")
    lines = [
        ".open --new ledger.db",
        "PRAGMA synchronous = OFF;",
        "PRAGMA journal_mode = PERSIST;",
        "CREATE TABLE account (id INTEGER PRIMARY KEY, balance);",
        "CREATE TABLE transfer (source, target, amount);",
        "INSERT INTO account SELECT value, 10000 FROM generate_series(0, 1999);",
    ]
    for _ in range(transactions):
        source, target, amount = (rng.randrange(2000) for _ in range(3))
        lines.append(
            f"BEGIN; INSERT INTO transfer VALUES ({source}, {target}, {amount});"
            f" UPDATE account SET balance = balance - {amount} WHERE id = {source};"
            f" UPDATE account SET balance = balance + {amount} WHERE id = {target}; COMMIT;"
        )
    lines.append("SELECT sum(balance), min(balance), max(balance) FROM account;\n")
    return "\n".join(lines)
