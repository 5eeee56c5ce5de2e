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
    """
    ALTER TABLE findings ADD COLUMN note TEXT NOT NULL DEFAULT '';
    ALTER TABLE findings ADD COLUMN tolerance_free INTEGER NOT NULL DEFAULT 0;
    UPDATE findings SET tolerance_free = kind NOT IN
        ('value', 'rounding', 'accumulator', 'operands', 'flushed', 'strides', 'offset', 'far');
    ALTER TABLE run_targets ADD COLUMN inapplicable TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE run_targets ADD COLUMN worker_seconds REAL NOT NULL DEFAULT 0;
    UPDATE run_targets SET worker_seconds = seconds;
    CREATE INDEX findings_by_rank ON findings
        (status = 'fixed', status = 'ignored', NOT tolerance_free, target, found_at_case, id);
    ALTER TABLE runs ADD COLUMN uid TEXT NOT NULL DEFAULT '';
    UPDATE runs SET uid = started || ' ' || seed || ' ' || id;
    CREATE TABLE events (
        finding TEXT NOT NULL REFERENCES findings (id),
        time TEXT NOT NULL,
        status TEXT NOT NULL,
        manual INTEGER NOT NULL,
        note TEXT NOT NULL,
        kernel TEXT NOT NULL,
        git_commit TEXT NOT NULL,
        device TEXT NOT NULL,
        PRIMARY KEY (finding, time, status)
    );
    INSERT INTO events SELECT id, first_seen, 'open', 0, '', '', '', '' FROM findings;
    INSERT INTO events SELECT id, replace(last_seen, '+', '.000001+'), status, 0, '', '', '', ''
        FROM findings WHERE status != 'open';
    CREATE TABLE evidence (
        finding TEXT PRIMARY KEY REFERENCES findings (id),
        data TEXT NOT NULL
    );
    CREATE TABLE coverage (
        target TEXT NOT NULL,
        run INTEGER NOT NULL REFERENCES runs (id),
        time TEXT NOT NULL,
        seconds REAL NOT NULL,
        cases INTEGER NOT NULL,
        features INTEGER NOT NULL,
        PRIMARY KEY (target, run, time)
    );
    CREATE TABLE warnings (
        run INTEGER NOT NULL REFERENCES runs (id),
        text TEXT NOT NULL,
        PRIMARY KEY (run, text)
    );
    CREATE VIEW failing AS
        SELECT id, target, gate, kind, status, tolerance_free, hits,
            json_extract(minimal_case, '$.dims') AS dims,
            json_extract(minimal_case, '$.dtype') AS dtype,
            json_extract(violation, '$.message') AS message,
            json_extract(violation, '$.location') AS location,
            depends_on, note, first_seen, last_seen
        FROM findings WHERE status IN ('open', 'confirmed', 'regressed')
        ORDER BY NOT tolerance_free, target, found_at_case;
    CREATE VIEW run_totals AS
        SELECT run, started, ended, target, seconds, features,
            coalesce(json_extract(counts, '$.cases'), 0) AS cases,
            coalesce(json_extract(counts, '$.judged'), 0) AS judged,
            json_extract(environment, '$.kernel') AS kernel,
            json_extract(environment, '$.commit') AS git_commit,
            json_extract(environment, '$.gpu') AS gpu
        FROM run_targets JOIN runs ON id = run ORDER BY started;
    CREATE VIEW gate_cases AS
        SELECT target, key AS gate, sum(value) AS cases FROM run_targets, json_each(counts)
        WHERE key GLOB '[A-Z][A-Z][A-Z]-[0-9][0-9]' GROUP BY target, key;
    """,
    """
    ALTER TABLE findings ADD COLUMN severity TEXT;
    ALTER TABLE findings ADD COLUMN impact TEXT NOT NULL DEFAULT '';
    ALTER TABLE findings ADD COLUMN amplified INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE findings ADD COLUMN worst_case TEXT NOT NULL DEFAULT 'null';
    ALTER TABLE findings ADD COLUMN worst_violation TEXT NOT NULL DEFAULT 'null';
    ALTER TABLE findings ADD COLUMN covers TEXT NOT NULL DEFAULT '[]';
    DROP INDEX findings_by_rank;
    CREATE INDEX findings_by_rank ON findings (
        status = 'fixed', status = 'ignored',
        CASE severity WHEN 'critical' THEN 0 WHEN 'major' THEN 1 WHEN 'minor' THEN 3 ELSE 2 END,
        NOT tolerance_free, target, found_at_case, id
    );
    DROP VIEW failing;
    CREATE VIEW failing AS
        SELECT id, target, gate, kind, status, tolerance_free, hits,
            json_extract(minimal_case, '$.dims') AS dims,
            json_extract(minimal_case, '$.dtype') AS dtype,
            json_extract(violation, '$.message') AS message,
            json_extract(violation, '$.location') AS location,
            depends_on, note, first_seen, last_seen, severity, impact
        FROM findings WHERE status IN ('open', 'confirmed', 'regressed')
        ORDER BY
            CASE severity WHEN 'critical' THEN 0 WHEN 'major' THEN 1 WHEN 'minor' THEN 3 ELSE 2 END,
            NOT tolerance_free, target, found_at_case;
    """,
)
VERSION = len(MIGRATIONS)
