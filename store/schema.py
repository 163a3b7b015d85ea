"""The tables, which every back end shares."""

from perdure.store import views

TABLES = (
    """CREATE TABLE runs (
        uid {text} PRIMARY KEY, id {text} NOT NULL UNIQUE, graph TEXT NOT NULL, root {text} NOT NULL,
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

# An owner that has let go has a lease with no expiry.
_LEASES = "CREATE TABLE leases (owner TEXT PRIMARY KEY, expires_at TIMESTAMPTZ)"

# Comes before each write. Whoever appends to a run locks its row first, and in one order, so none deadlock.
_ADMIT = """CREATE FUNCTION admit(old TEXT, starting BOOLEAN, hint BOOLEAN) RETURNS void AS $$
    DECLARE uids TEXT[] := string_to_array(old, ' '); locked BIGINT;
    BEGIN
        PERFORM FROM runs WHERE uid = ANY (uids) ORDER BY uid FOR UPDATE;
        GET DIAGNOSTICS locked = ROW_COUNT;
        IF locked < cardinality(uids) THEN
            RAISE integrity_constraint_violation USING MESSAGE = 'the run has been pruned';
        END IF;
        IF starting THEN
            IF EXISTS (SELECT FROM settings WHERE name = 'frozen') THEN
                RAISE integrity_constraint_violation USING MESSAGE = 'the store is frozen';
            END IF;
        END IF;
        IF hint THEN PERFORM pg_notify(current_schema(), ''); END IF;
    END $$ LANGUAGE plpgsql"""


def sqlite() -> list[str]:
    tables = [table.format(text="TEXT", real="REAL", bytes="BLOB") for table in TABLES]
    return [*tables, *views.statements(views.SQLite())]


def postgres() -> list[str]:
    # Keys sort by their bytes, as they do in SQLite.
    tables = [table.format(text='TEXT COLLATE "C"', real="FLOAT8", bytes="BYTEA") for table in TABLES]
    return [*tables, _LEASES, _ADMIT, *views.statements(views.Postgres())]
