"""The views through which users read a store. Written once; a dialect supplies the JSON functions."""

import abc


class Dialect(abc.ABC):
    """Each method takes SQL expressions and gives one."""

    @abc.abstractmethod
    def parse(self, text: str) -> str: ...

    @abc.abstractmethod
    def decode(self, data: str) -> str: ...

    @abc.abstractmethod
    def text(self, json: str, *path: str | int) -> str: ...

    @abc.abstractmethod
    def part(self, json: str, *path: str | int) -> str: ...

    @abc.abstractmethod
    def at(self, array: str, index: str) -> str: ...

    @abc.abstractmethod
    def items(self, array: str) -> str:
        """A table of `key` (from 0), `value` (as JSON) and `atom` (as text; null for an object)."""

    @abc.abstractmethod
    def members(self, json: str) -> str:
        """The same, of an object."""

    @abc.abstractmethod
    def named_in(self, condition: str) -> str:
        """A table of `atom`: the nodes that a condition names."""

    @abc.abstractmethod
    def names(self, source: str) -> str:
        """An array of the nodes that an input names."""

    def number(self, json: str, name: str, default: int | str = "NULL") -> str:
        return f"coalesce(CAST({self.text(json, name)} AS BIGINT), {default})"


_LISTS = ("all", "first", "successes", "outcomes")


class SQLite(Dialect):
    def parse(self, text: str) -> str:
        return text

    def decode(self, data: str) -> str:
        return f"CAST({data} AS TEXT)"

    def text(self, json: str, *path: str | int) -> str:
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        return f"json_extract({json}, '${steps}')"

    def part(self, json: str, *path: str | int) -> str:
        return self.text(json, *path)

    def at(self, array: str, index: str) -> str:
        return f"json_extract({array}, '$[' || ({index}) || ']')"

    def items(self, array: str) -> str:
        return f"json_each({array})"

    def members(self, json: str) -> str:
        return f"json_each({json})"

    def named_in(self, condition: str) -> str:
        leaves = "key = 'node' AND path NOT LIKE '%.value%'"
        return self.items(f"(SELECT json_group_array(atom) FROM json_tree({condition}) WHERE {leaves})")

    def names(self, source: str) -> str:
        lists = ", ".join(self.part(source, form) for form in _LISTS)
        return f"coalesce({lists}, json_array({self.text(source, 'node')}))"


class Postgres(Dialect):
    _ATOM = "CASE WHEN jsonb_typeof(value) <> 'object' THEN value #>> '{}' END AS atom"

    def parse(self, text: str) -> str:
        # jsonb holds no NUL. An escaped backslash is spelled another way first, so that it is not misread.
        return rf"replace(replace({text}, E'\\\\', E'\\u005c'), E'\\u0000', E'\\ufffd')::jsonb"

    def decode(self, data: str) -> str:
        return f"convert_from({data}, 'UTF8')"

    def text(self, json: str, *path: str | int) -> str:
        return f"({json} #>> '{{{','.join(map(str, path))}}}')"

    def part(self, json: str, *path: str | int) -> str:
        return f"({json} #> '{{{','.join(map(str, path))}}}')"

    def at(self, array: str, index: str) -> str:
        return f"({array} -> CAST({index} AS INTEGER))"

    def items(self, array: str) -> str:
        elements = f"jsonb_array_elements({array}) WITH ORDINALITY AS element (value, place)"
        return f"LATERAL (SELECT place - 1 AS key, value, {self._ATOM} FROM {elements})"

    def members(self, json: str) -> str:
        return f"LATERAL (SELECT key, value, {self._ATOM} FROM jsonb_each({json}))"

    def named_in(self, condition: str) -> str:
        below = "coalesce(part -> 'all', part -> 'any', part -> 'of', jsonb_build_array(part -> 'not'))"
        return f"""LATERAL (WITH RECURSIVE parts (part) AS (SELECT {condition} UNION ALL
            SELECT value FROM parts, jsonb_array_elements({below}) WHERE value <> 'null')
            SELECT part ->> 'node' AS atom FROM parts)"""

    def names(self, source: str) -> str:
        lists = ", ".join(self.part(source, form) for form in _LISTS)
        return f"coalesce({lists}, jsonb_build_array({self.part(source, 'node')}))"


def statements(dialect: Dialect) -> list[str]:
    queries = {**_facts(dialect), **_revisions(dialect), **_executions(dialect)}
    return [f"CREATE VIEW {name} AS {query}" for name, query in queries.items()]


def _value(d: Dialect, ref: str) -> str:
    """The JSON text that a reference stands for."""
    large = f"SELECT {d.decode('data')} FROM blobs WHERE digest = {d.text(ref, 0)}"
    return f"coalesce({d.text(ref, 1)}, ({large}))"


def _facts(d: Dialect) -> dict[str, str]:
    ending = f"""(SELECT {d.at(d.parse("commits.facts"), "binding.producer_seq - commits.seq")}
        FROM commits WHERE commits.run = runs.uid AND commits.seq = (SELECT max(seq) FROM commits AS earlier
            WHERE earlier.run = runs.uid AND earlier.seq <= binding.producer_seq))"""
    return {
        "facts": f"""
            SELECT runs.id AS run, commits.seq + item.key AS seq, commits.at,
                {d.text("item.value", "kind")} AS kind, {d.text("item.value", "node")} AS node,
                item.value AS fact
            FROM runs JOIN commits ON commits.run = runs.uid, {d.items(d.parse("commits.facts"))} AS item""",
        "results": f"""
            SELECT run, {d.number("fact", "revision", 1)} AS revision, node, seq,
                {d.number("fact", "result_version", 1)} AS result_version,
                {d.text("fact", "result", 0)} AS digest, {_value(d, d.part("fact", "result"))} AS value
            FROM facts WHERE kind = 'ended' AND {d.text("fact", "state")} = 'SUCCEEDED'""",
        "input_bindings": f"""
            SELECT binding.*, {d.number(ending, "result_version", 1)} AS result_version,
                {d.text(ending, "result", 0)} AS digest
            FROM runs, (
                SELECT run, {d.number("fact", "revision", 1)} AS revision, node, seq AS claim,
                    {d.number("fact", "attempt", 1)} AS attempt, input.key AS parameter,
                    producer.key AS producer, CAST(producer.atom AS BIGINT) AS producer_seq
                FROM facts, {d.members(d.part("fact", "inputs"))} AS input,
                    {d.members("input.value")} AS producer
                WHERE kind = 'claimed'
            ) AS binding WHERE runs.id = binding.run""",
    }


def _revisions(d: Dialect) -> dict[str, str]:
    document = f"coalesce({d.part('fact', 'graph')}, {d.part('fact', 'nodes')})"
    rule = "CASE WHEN entry.atom IS NULL THEN entry.value END"
    form = " ".join(f"WHEN {d.part('input.value', form)} IS NOT NULL THEN '{form}'" for form in _LISTS)
    child = "run, revision, node AS child"
    afters = f"node_definitions, {d.items(d.part('definition', 'after'))} AS entry"
    name = f"upper({d.text(rule, 'rule')})"
    inputs = [
        f"""SELECT {child}, parent.atom, CASE {form} ELSE 'node' END, input.key
            FROM node_definitions, {d.members(d.part("definition", field))} AS input,
                {d.items(d.names("input.value"))} AS parent"""
        for field in ("inputs", "for_each")
    ]
    return {
        "revisions": f"""
            SELECT run, {d.number("fact", "revision", 1)} AS revision, seq, at, runs.graph,
                max({d.number("fact", "policy_version")}) OVER (PARTITION BY run) AS policy_version,
                {d.text("fact", "reason")} AS reason, {d.text(document, 0)} AS digest,
                {d.parse(_value(d, document))} AS document, {d.part("fact", "actions")} AS actions,
                {d.part("fact", "removed")} AS removed, {d.part("fact", "reset")} AS reset
            FROM facts JOIN runs ON runs.id = facts.run WHERE kind IN ('created', 'patched')""",
        # What each revision does to a node. A patch can remove a node and define another under its id.
        "_changes": f"""
            SELECT run, revision, seq, {d.text("item.value", "id")} AS node, 'define' AS change, digest,
                item.value AS definition
            FROM revisions, {d.items(d.part("document", "nodes"))} AS item
            UNION ALL SELECT run, revision, seq, item.atom, 'remove', NULL, NULL
            FROM revisions, {d.items("removed")} AS item
            UNION ALL SELECT run, revision, seq, item.atom, 'reset', NULL, NULL
            FROM revisions, {d.items("reset")} AS item""",
        "node_definitions": f"""
            SELECT span.run, revisions.revision, node, {d.text("definition", "action")} AS action,
                span.revision AS defined_in, span.digest, definition
            FROM (
                SELECT *, lead(revision) OVER (PARTITION BY run, node ORDER BY revision, change DESC) AS until
                FROM _changes WHERE change <> 'reset'
            ) AS span JOIN revisions ON revisions.run = span.run AND revisions.revision >= span.revision
            WHERE change = 'define' AND (until IS NULL OR revisions.revision < until)""",
        "edges": f"""
            SELECT DISTINCT run, revision, parent, child,
                CASE WHEN how IN ('node', 'all') THEN 'ALL_SUCCESS' WHEN how = 'outcomes' THEN 'ALL_TERMINAL'
                    WHEN how IN ('first', 'successes') THEN 'ANY_SUCCESS' ELSE how END AS rule,
                CASE WHEN parameter IS NOT NULL THEN how END AS form, parameter
            FROM (
                SELECT {child}, entry.atom AS parent, 'ALL_SUCCESS' AS how, NULL AS parameter FROM {afters}
                UNION ALL SELECT {child}, parent.atom, {name}, NULL
                FROM {afters}, {d.items(d.part(rule, "nodes"))} AS parent
                UNION ALL SELECT {child}, parent.atom, {name}, NULL
                FROM {afters}, {d.named_in(d.part(rule, "when"))} AS parent
                UNION ALL {" UNION ALL ".join(inputs)}
            ) AS edge WHERE parent IS NOT NULL""",
    }


def _executions(d: Dialect) -> dict[str, str]:
    return {
        # Where an execution begins, or its node is removed; and each fact that moves a node.
        "_moves": f"""
            SELECT run, node, seq, revision, CASE WHEN max(CASE WHEN change <> 'remove' THEN 1 END) = 1
                THEN 'begun' ELSE 'removed' END AS kind, {d.part(d.parse("'{}'"), "none")} AS fact
            FROM _changes GROUP BY run, node, seq, revision
            UNION ALL SELECT run, node || '[' || item.key || ']', seq, revision, 'begun', NULL
            FROM (
                SELECT *, coalesce(max({d.number("fact", "revision")})
                    OVER (PARTITION BY run ORDER BY seq), 1) AS revision
                FROM facts WHERE kind IN ('patched', 'expanded')
            ) AS expansion, {d.items(d.part("fact", "items"))} AS item
            UNION ALL SELECT run, node, seq, NULL, kind, fact FROM facts WHERE kind IN
                ('claimed', 'ended', 'halted', 'woken', 'erred', 'interrupted', 'suspended', 'expanded',
                'resolved')""",
        "node_executions": f"""
            SELECT run, began_in AS revision, node, replaced_in,
                CASE WHEN kind IN ('ended', 'halted') THEN {d.text("fact", "state")}
                    WHEN kind = 'claimed' THEN 'RUNNING' WHEN kind IN ('begun', 'woken') THEN 'PENDING'
                    ELSE 'WAITING' END AS state,
                seq AS state_version, generation, coalesce(attempt, 0) AS attempt,
                {d.text("fact", "result", 0)} AS digest,
                CASE WHEN kind IN ('ended', 'halted') THEN {d.text("fact", "reason")} END AS reason
            FROM (
                SELECT *, max(revision) OVER execution AS began_in, max(seq) OVER execution AS last,
                    max(CASE WHEN kind = 'claimed' THEN {d.number("fact", "generation", 1)} END)
                        OVER execution AS generation,
                    max(CASE WHEN kind = 'claimed' THEN {d.number("fact", "attempt", 1)} END)
                        OVER execution AS attempt
                FROM (
                    SELECT *, max(CASE WHEN revision IS NOT NULL THEN seq END) OVER life AS since,
                        lead(revision) OVER life AS replaced_in
                    FROM _moves WINDOW life AS (PARTITION BY run, node ORDER BY seq)
                ) AS move WINDOW execution AS (PARTITION BY run, node, since)
            ) AS move WHERE seq = last AND kind <> 'removed'""",
        "reuses": """
            SELECT kept.run, revisions.revision, node, kept.revision AS began_in,
                CASE WHEN state_version < revisions.seq THEN kept.digest END AS digest
            FROM node_executions AS kept
                JOIN revisions ON revisions.run = kept.run AND revisions.revision > kept.revision
            WHERE replaced_in IS NULL OR revisions.revision < replaced_in""",
    }
