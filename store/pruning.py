"""Deleting old runs. A run and its child runs go together, so that none is left without what it needs."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from perdure.graph.facts import Created, Patched
from perdure.store.backend import Backend
from perdure.store.history import PAGE_COMMITS

Traces = tuple[Created, list[int]]  # a run that had a workspace, and the revisions of its branches

_AT_REST = (
    "state IN ('SUCCEEDED', 'FAILED', 'CANCELLED') AND owner IS NULL AND wake_at IS NULL AND holds IS NULL"
)


def candidates(backend: Backend, before: float) -> list[str]:
    """The runs that ended before a time and are nobody's child."""
    sql = f"SELECT id FROM runs WHERE root = id AND {_AT_REST} AND updated_at <= ? ORDER BY uid"
    return [id for (id,) in backend.execute(sql, [before])]


def prune(backend: Backend, roots: Sequence[str], before: float) -> tuple[int, list[Traces]]:
    """Returns how many runs went, and what they have left on disk."""
    marks = ",".join("?" * len(roots))
    columns = f"SELECT uid, root, {_AT_REST} AND updated_at <= ? FROM runs"
    sql = f"""{columns} WHERE id IN ({marks}) AND root = id
        UNION ALL {columns} WHERE root IN ({marks}) AND root <> id"""
    with backend.exclusive():  # a rollback may have reopened a candidate
        members = backend.execute(sql, [before, *roots] * 2)
        needed = {root for _, root, old in members if not old}
        uids = [uid for uid, root, _ in members if root not in needed]
        traces = [found for uid in uids if (found := _traces(backend, uid))]
        digests = {
            name for (name,) in backend.select_in("SELECT digest FROM blob_uses WHERE run IN ({})", uids)
        }
        backend.select_in("DELETE FROM runs WHERE uid IN ({})", uids)
        unused = "NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_uses.digest = blobs.digest)"
        backend.select_in(f"DELETE FROM blobs WHERE digest IN ({{}}) AND {unused}", digests)
    backend.committed(20_000 * len(uids))
    return len(uids), traces


def _traces(backend: Backend, uid: str) -> Traces | None:
    first = backend.commits(uid, 0, 1)
    created = first[0][2][0] if first else None
    if not isinstance(created, Created) or created.workspace is None:
        return None
    after, revisions = 0, []
    while commits := backend.commits(uid, after, PAGE_COMMITS):
        after = commits[-1][0]
        patches = [fact for _, _, facts in commits for fact in facts if isinstance(fact, Patched)]
        revisions += [patch.revision for patch in patches if patch.branch]
    return created, revisions


def set_aside_checkpoints(backend: Backend, folders: Collection[Path]) -> list[Path]:
    """Of these folders beside a SQLite store, rename those that no run uses. Returns what can be deleted."""
    sql = "SELECT json_extract(facts, '$[0].checkpoints') FROM runs JOIN commits ON run = uid AND seq = 1"
    with backend.exclusive():  # a run that starts meanwhile finds its folder whole, or not at all
        used = {Path(folder) for (folder,) in backend.execute(f"{sql} GROUP BY 1") if folder}
        for folder in set(folders) - used:
            with contextlib.suppress(OSError):  # it was never made
                folder.rename(folder.with_suffix(".pruned"))
    return [path for home in {folder.parent for folder in folders} for path in home.glob("*.pruned")]
