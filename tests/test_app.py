"""Slips in using the public names are refused where they are made."""

import anyio
import pytest

import perdure


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        (lambda app: app.action(retries=3), 'no option "retries"; did you mean "retry"'),
        (lambda app: app.action(gpu=True), "its options are name, kind"),
        (lambda app: app.tool(idempotant=True), 'did you mean "idempotent"'),
        (lambda app: app.tool("mail"), 'name="mail"'),
        (lambda app: app.tool(reconcile=True)(print), "reconcile takes a function"),
        (lambda app: app.migration(print, 1, 2), "names an action"),
        (lambda app: app.migration("quote", "1", "2"), "whole numbers"),
        (lambda app: app.migration("quote", 1, 1), "to another"),
    ],
)
def test_a_slip_in_a_decorator_is_named(slip, said):
    with pytest.raises(perdure.UsageError, match=said):
        slip(perdure.App())


def test_a_cursor_that_is_still_text_is_refused():
    async def main():
        async with perdure.Client(":memory:") as client:
            run = await client.start({"id": "g", "nodes": [{"id": "a", "action": "a"}]})
            with pytest.raises(perdure.UsageError, match="as an int"):
                run.events(after="3")

    anyio.run(main)
