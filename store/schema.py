"""The tables, which every back end shares, and the views through which users read them."""

TABLES = (
    """CREATE TABLE runs (
        uid {text} PRIMARY KEY, id {text} NOT NULL UNIQUE, graph TEXT NOT NULL, root TEXT NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL, state TEXT NOT NULL, owner TEXT,
        wake_at {real}, wants {text}, holds TEXT, poked BIGINT NOT NULL, outcome TEXT)""",
    "CREATE INDEX runs_by_state ON runs (state, uid)",
    "CREATE INDEX runs_by_root ON runs (root) WHERE root <> id",
    "CREATE INDEX runs_due ON runs (wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX runs_wanting ON runs (wants) WHERE wants IS NOT NULL",
    "CREATE INDEX runs_holding ON runs (holds) WHERE holds IS NOT NULL",
    """CREATE TABLE commits (
        run {text} NOT NULL REFERENCES runs (uid) ON DELETE CASCADE, seq BIGINT NOT NULL,
        at {real} NOT NULL, facts TEXT NOT NULL, PRIMARY KEY (run, seq))""",
    "CREATE TABLE blobs (digest {text} PRIMARY KEY, data {bytes} NOT NULL)",
    """CREATE TABLE blob_uses (
        run {text} NOT NULL REFERENCES runs (uid) ON DELETE CASCADE,
        digest {text} NOT NULL REFERENCES blobs (digest), PRIMARY KEY (run, digest))""",
    "CREATE INDEX blob_uses_by_digest ON blob_uses (digest)",
    "CREATE TABLE owners (id TEXT PRIMARY KEY, manifest TEXT NOT NULL, serves_all INTEGER NOT NULL)",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
)

SQLITE_VIEWS = (
    """CREATE VIEW facts AS
        SELECT runs.id AS run, commits.seq + item.key AS seq, commits.at,
            json_extract(item.value, '$.kind') AS kind, json_extract(item.value, '$.node') AS node,
            item.value AS fact
        FROM runs JOIN commits ON commits.run = runs.uid, json_each(commits.facts) AS item""",
)

SQLITE = (*(table.format(text="TEXT", real="REAL", bytes="BLOB") for table in TABLES), *SQLITE_VIEWS)
