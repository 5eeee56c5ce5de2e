"""The database's tables. A released migration is never edited: a change is one more entry."""

MIGRATIONS = (
    """
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        started TEXT NOT NULL,
        ended TEXT,
        seed TEXT NOT NULL,
        settings TEXT NOT NULL
    );
    CREATE TABLE run_targets (
        run INTEGER NOT NULL REFERENCES runs (id),
        target TEXT NOT NULL,
        source TEXT NOT NULL,
        environment TEXT NOT NULL,
        waivers TEXT NOT NULL,
        seconds REAL NOT NULL,
        counts TEXT NOT NULL,
        features INTEGER NOT NULL,
        corpus INTEGER NOT NULL,
        notes TEXT NOT NULL,
        kernels TEXT NOT NULL,
        unreached TEXT NOT NULL,
        PRIMARY KEY (run, target)
    );
    CREATE TABLE findings (
        id TEXT PRIMARY KEY,
        target TEXT NOT NULL,
        source TEXT NOT NULL,
        gate TEXT NOT NULL,
        kind TEXT NOT NULL,
        status TEXT NOT NULL,
        merged_into TEXT,
        hits INTEGER NOT NULL,
        found_at_case INTEGER NOT NULL,
        minimised INTEGER NOT NULL,
        reproduced TEXT NOT NULL,
        violation TEXT NOT NULL,
        cause TEXT NOT NULL,
        depends_on TEXT NOT NULL,
        minimal_case TEXT NOT NULL,
        original_case TEXT NOT NULL,
        environment TEXT NOT NULL,
        first_seen TEXT NOT NULL,
        last_seen TEXT NOT NULL
    );
    CREATE INDEX findings_by_target ON findings (target);
    """,
)
VERSION = len(MIGRATIONS)
