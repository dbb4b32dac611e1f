"""An answer as lines for a terminal."""

from collections.abc import Iterator, Sequence

from cli.diagnose import answers, changes
from cli.printers import text


def lines(answer: answers.Answer) -> Iterator[str]:
    yield text.plain(f"Pod {answer.pod} {answer.summary}")
    width = max((len(label) for label, _ in answer.request), default=0)
    nearest = [f"{node.name}: {obstacle.text}" for node in answer.nearest for obstacle in node.obstacles]
    sections = [
        ("Attach pod for", [answer.holder_for] * bool(answer.holder_for)),
        ("Request", [f"{label:{width}}  {said}" for label, said in answer.request]),
        ("Policy", [answer.policy]),
        ("Queue", list(answer.queue)),
        ("Shares", answer.shares),
        ("Attached shares", list(answer.attached)),
        ("Nearest nodes", nearest),
        ("The scheduler says", [answer.scheduler] * bool(answer.scheduler)),
        ("Also", answer.notes),
        *(
            (f"{'Or' if number else 'Smallest change'}, to run on {plan.node}", _steps(plan.changes))
            for number, plan in enumerate(answer.plans)
        ),
        (
            "Smallest change",
            ["none of the few that were tried is enough"] * bool(nearest and not answer.plans),
        ),
        ("For a full answer you need the right to", answer.missing),
    ]
    for heading, body in sections:
        if body:
            yield f"\n{heading}:"
            yield from (f"  {text.plain(line)}" for line in body)


def _steps(steps: Sequence[changes.Change]) -> list[str]:
    found = []
    for step in steps:
        unsure = "" if step.checked else " (this may not be enough)"
        # Without these words, a reader may take the command for the way to wait.
        now = ", or end it now with this command:" * step.command.startswith("kubectl delete")
        found.append(step.text[:1].upper() + step.text[1:] + unsure + now)
        found += [f"$ {step.command}"] * bool(step.command)
    return found + ["Then create the pod again"] * any(step.patch for step in steps)
