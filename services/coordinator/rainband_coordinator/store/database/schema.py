"""The tables, as the scripts that make them."""

MIGRATIONS = [
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        state TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX runs_by_state ON runs (state);
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        run TEXT NOT NULL,
        time REAL NOT NULL,
        kind TEXT NOT NULL,
        text TEXT NOT NULL,
        node TEXT NOT NULL,
        step INTEGER NOT NULL,
        measured TEXT NOT NULL
    );
    CREATE INDEX events_by_run ON events (run, sequence);
    CREATE TABLE points (
        run TEXT NOT NULL,
        step INTEGER NOT NULL,
        kind TEXT NOT NULL,
        measured TEXT NOT NULL,
        PRIMARY KEY (run, step, kind DESC)
    ) WITHOUT ROWID;
    """,
    """
    ALTER TABLE runs ADD COLUMN model TEXT NOT NULL DEFAULT '';
    CREATE INDEX runs_by_model ON runs (model);
    CREATE TABLE models (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE drained (node TEXT PRIMARY KEY);
    """,
    """
    ALTER TABLE runs ADD COLUMN sweep TEXT NOT NULL DEFAULT '';
    CREATE INDEX runs_by_sweep ON runs (sweep);
    CREATE TABLE sweeps (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        record TEXT NOT NULL
    );
    CREATE TABLE trials (
        sweep TEXT NOT NULL,
        number INTEGER NOT NULL,
        unstarted INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (sweep, number)
    );
    CREATE INDEX trials_to_start ON trials (sweep, number) WHERE unstarted;
    """,
    """
    CREATE TABLE users (
        name TEXT PRIMARY KEY COLLATE NOCASE,
        is_admin INTEGER NOT NULL,
        added_at REAL NOT NULL
    );
    CREATE TABLE machines (
        name TEXT PRIMARY KEY COLLATE NOCASE,
        joined_at REAL NOT NULL,
        invitation TEXT NOT NULL
    );
    CREATE TABLE secrets (
        digest TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        holder TEXT NOT NULL,
        expires_at REAL NOT NULL,
        uses REAL NOT NULL
    );
    """,
    # It starts at 1, for what earlier releases have deleted.
    "CREATE TABLE unerased (count INTEGER NOT NULL); INSERT INTO unerased VALUES (1);"
    + "".join(
        f"CREATE TRIGGER erase_{table} AFTER DELETE ON {table}"
        " BEGIN UPDATE unerased SET count = count + 1; END;"
        for table in ("runs", "models", "sweeps", "users", "machines")
    ),
    "UPDATE events SET text = 'suspended' WHERE kind = 'worker_left' AND text = 'benched'",
]
"""Script N takes the format from version N to N + 1. Released ones never change."""
