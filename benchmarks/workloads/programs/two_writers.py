"""Two processes do small transactions on one database: two_writers.py sqlite|lmdb COUNT"""

import os
import sqlite3
import sys
import time


def use_sqlite(count: int, worker: int) -> None:
    db = sqlite3.connect("db.sqlite", timeout=60, isolation_level=None)
    db.executescript("pragma journal_mode=wal; pragma synchronous=off")
    db.execute("create table if not exists items(key integer primary key, value text)")
    for number in range(count):
        db.execute("replace into items values (?, ?)", (number % 5000, f"{worker} {number}" * 8))
        db.execute("select value from items where key = ?", (number * 7 % 5000,)).fetchall()
    db.close()


def use_lmdb(count: int, worker: int) -> None:
    import lmdb  # type: ignore[import-not-found]

    with lmdb.open("db.lmdb", map_size=1 << 40, sync=False) as db:
        for number in range(count):
            with db.begin(write=True) as writing:
                writing.put(b"%d" % (number % 5000), b"%d %d" % (worker, number) * 8)
            with db.begin() as reading:
                reading.get(b"%d" % (number * 7 % 5000))


def main() -> None:
    use, count = {"sqlite": use_sqlite, "lmdb": use_lmdb}[sys.argv[1]], int(sys.argv[2])
    use(0, 0)
    began, child = time.monotonic(), os.fork()
    use(count // 2, child == 0)
    if child == 0:
        os._exit(0)
    if os.wait()[1] != 0:
        sys.exit("the second writer failed")
    print(f"{count} operations, {count / (time.monotonic() - began)} a second")


if __name__ == "__main__":
    main()
