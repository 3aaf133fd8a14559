"""Steps that follow a script, for tests that run in this process."""

from batch_celery import Decider, Tasklet


def step(name, *outcomes, **options):
    """On successive calls it returns, or raises, each of `outcomes`. After that it completes."""
    return Tasklet(name, follow(outcomes, None), **options)


def decide(name, *answers):
    return Decider(name, follow(answers, "COMPLETED"))


def follow(outcomes, default):
    pending = iter(outcomes)

    def call(ctx):
        outcome = next(pending, default)
        if isinstance(outcome, type):
            raise outcome(f"{ctx.step_name} broke")
        return outcome

    return call


def ran(execution):
    """The job's status and its steps, as in "FAILED: a b!", where ! is failed, ~ abandoned and ^ stopped."""
    marks = {"COMPLETED": "", "FAILED": "!", "ABANDONED": "~", "STOPPED": "^"}
    return " ".join([f"{execution.status}:", *(each.name + marks[each.status] for each in execution.steps)])
