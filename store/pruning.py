"""Deleting old runs. A run and its child runs go together, so that none is left without what it needs."""

from collections.abc import Sequence

from perdure.graph.facts import Created, Patched
from perdure.store.backend import Backend
from perdure.store.history import PAGE_COMMITS

_AT_REST = (
    "state IN ('SUCCEEDED', 'FAILED', 'CANCELLED') AND owner IS NULL AND wake_at IS NULL AND holds IS NULL"
)


def candidates(backend: Backend, before: float) -> list[str]:
    """The runs that ended before a time and are nobody's child."""
    sql = f"SELECT id FROM runs WHERE root = id AND {_AT_REST} AND updated_at <= ? ORDER BY uid"
    return [id for (id,) in backend.execute(sql, [before])]


def prune(backend: Backend, roots: Sequence[str], before: float) -> tuple[int, list[tuple[Created, int]]]:
    """Returns how many runs went, and for each of their workspace branches, its run and revision."""
    marks = ",".join("?" * len(roots))
    columns = f"SELECT uid, root, {_AT_REST} AND updated_at <= ? FROM runs"
    sql = f"""{columns} WHERE id IN ({marks}) AND root = id
        UNION ALL {columns} WHERE root IN ({marks}) AND root <> id"""
    with backend.exclusive():  # a rollback may have reopened a candidate
        members = backend.execute(sql, [before, *roots] * 2)
        needed = {root for _, root, old in members if not old}
        uids = [uid for uid, root, _ in members if root not in needed]
        branches = [branch for uid in uids for branch in _branches(backend, uid)]
        digests = {
            name for (name,) in backend.select_in("SELECT digest FROM blob_uses WHERE run IN ({})", uids)
        }
        backend.select_in("DELETE FROM runs WHERE uid IN ({})", uids)
        unused = "NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_uses.digest = blobs.digest)"
        backend.select_in(f"DELETE FROM blobs WHERE digest IN ({{}}) AND {unused}", digests)
    backend.committed(20_000 * len(uids))
    return len(uids), branches


def _branches(backend: Backend, uid: str) -> list[tuple[Created, int]]:
    found: list[tuple[Created, int]] = []
    first = backend.commits(uid, 0, 1)
    created = first[0][2][0] if first else None
    if isinstance(created, Created) and created.workspace is not None:
        after = 0
        while commits := backend.commits(uid, after, PAGE_COMMITS):
            after = commits[-1][0]
            patches = [fact for _, _, facts in commits for fact in facts if isinstance(fact, Patched)]
            found += [(created, patch.revision) for patch in patches if patch.branch]
    return found
