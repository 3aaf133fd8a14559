"""The reference has every public name, argument, default, method and attribute, and nothing that does not exist."""

import ast
import enum
import inspect
import re
from collections import Counter
from importlib import import_module

import pytest

import batch_celery
from batch_celery import errors, testing
from batch_celery.api.schedule import Schedule
from batch_celery.items.files.storage.settings import Storage
from batch_celery.items.files.writing.file_writer import FileWriter
from batch_celery.model.step_executions import Attempt
from batch_celery.schedules.backfill import Backfill, BackfillProgress
from batch_celery.schedules.control import Schedules
from batch_celery.schedules.reports import ScheduleReport
from batch_celery.schedules.store.runs import DueRun
from tests.docs import reference
from tests.support.processes import ROOT

MODULES = ["batch_celery"] + [
    f"batch_celery.{name}" for name in ("items", "items.arrow", "pipelines", "django", "signals", "testing")
]

# Users get these from the library and never make one, so their entries have no signature.
RECEIVED = """Attempt Backfill BackfillProgress Counts Dependency DueRun Execution Failure HistoryEntry Job LastRun
    MemberExecution Node Outcome Params PipelineExecution Schedule ScheduleReport Schedules SkipExport SkippedItem
    StepContext StepExecution Totals Upstream"""
# Users subclass these, and pass no arguments.
SUBCLASSED = "BatchReader CsvOptions Listener NotIdentifying Reader UploadOptions Writer"
# These entries list the arguments of the method that makes the object.
MADE_BY = {"Job": batch_celery.Batch.job, "Schedule": batch_celery.Job.schedule}

# Members without an underscore that only the library's other modules use. A new member goes here or in the reference.
INTERNAL = {
    "Backfill": "batch",
    "Batch": "add dispatcher launcher no_such_job request",
    "CsvOptions": "options_class",
    "Execution": "changed_params graph record restart_request",
    "Failure": "of",
    "Flow": "chains tables",
    "Job": """children computed flows graph last_run_per limits listeners outline params request schedules steps
        unit_keys version_keys""",
    "MemberState": "is_closed",
    "Node": "can_run is_suited session_closed steps",
    "Outcome": "failed",
    "PipelineExecution": "obstacles of",
    "Reader": "calls_user_code replan",
    "Schedule": "after_previous deadline module params skip source timetable",
    "Schedules": "extension",
    "StepContext": "partition_writer_checkpoints",
    "Totals": "dump load zero",
    "WaitForFile": "local_files",
    "Writer": "calls_user_code",
}


class FileOptions:
    """The keywords that all writers of files share."""

    __signature__ = inspect.Signature(
        [each for each in reference.parameters_of(FileWriter) if each.kind is each.KEYWORD_ONLY]
    )


class LocalContainer:
    """Stands in for the real class, whose import of pytest-celery would add tasks to every app of this process."""

    __signature__ = reference.signature_in_source(ROOT / "batch_celery/testing/containers.py")


SHARED_OPTIONS = {"Storage options": Storage, "File options": FileOptions}

ENTRIES = [
    (heading.strip("`"), text)
    for page in sorted(ROOT.glob("docs/reference/*.md"))
    for heading, text in reference.sections(page.read_text(encoding="utf-8"))
    if heading.startswith("`") or heading in SHARED_OPTIONS
]


def public_names():
    names = {name: getattr(module, name) for module in map(import_module, MODULES) for name in module.__all__}
    names |= {name: value for name, value in vars(errors).items() if isinstance(value, type)}
    names |= {name: None for name in vars(testing) if name.startswith("batch_")}  # the fixtures
    others = (Attempt, Backfill, BackfillProgress, DueRun, LocalContainer, Schedule, ScheduleReport, Schedules)
    return names | {cls.__name__: cls for cls in others} | SHARED_OPTIONS


def needs_signature(name, target):
    if isinstance(target, type):
        is_made_by_us = issubclass(target, (enum.Enum, errors.BatchError)) or name in RECEIVED.split()
        return not is_made_by_us and name not in SUBCLASSED.split()
    return inspect.isfunction(target)


def faults_in_arguments(name, target, text):
    shown = [reference.normalized(each) for each in reference.SIGNATURE.findall(text)]
    real = [reference.signature_of(target)] if needs_signature(name, target) else []
    if shown != real:
        yield f"{name}: the signature is {real}, but the reference shows {shown}."
    maker = target if real else MADE_BY.get(name)
    arguments = (
        {each.name for each in reference.parameters_of(maker) if each.kind is not each.VAR_KEYWORD} if maker else set()
    )
    for argument in sorted(arguments - set(re.findall(r"`(\w+)`", text))):
        yield f"{name}: the argument {argument} is not described."
    for argument in sorted(reference.arguments_shown(text) - arguments):
        yield f"{name}: there is no argument {argument}."


def faults_in_members(name, cls, text, described):
    shown, real = reference.members_shown(text), reference.members_of(cls, described)
    for member, signature in shown.items():
        value = getattr(cls, member, None)
        if member not in real and not hasattr(cls, member):
            yield f"{name}: there is no member {member}."
        elif (
            expected := reference.signature_of(value) if inspect.isfunction(value) or inspect.ismethod(value) else ""
        ) != (signature and reference.normalized(signature)):
            yield f"{name}: {member}{expected} is shown as {member}{signature}."
    internal = set(INTERNAL.get(name, "").split())
    for member in sorted(internal - real):
        yield f"{name}: INTERNAL lists {member}, which is gone."
    # Users only make a definition such as a Chunk or a CsvReader, and hand it over. They call nothing on it.
    if shown or not needs_signature(name, cls):
        arguments = {each.name for each in reference.parameters_of(cls)} if needs_signature(name, cls) else set()
        for member in sorted(real - internal - arguments - set(shown)):
            yield f"{name}: the member {member} has no entry."


def faults(entries, public):
    counts = Counter(name for name, _ in entries)
    found = [f"{name} has {counts[name]} entries." for name in public if counts[name] != 1]
    described = [each for each in public.values() if isinstance(each, type)]
    for name, text in entries:
        if name not in public:
            found.append(f"{name} is no public name.")
            continue
        found += faults_in_arguments(name, public[name], text)
        if isinstance(public[name], type):
            found += faults_in_members(name, public[name], text, described)
    return found


def test_the_reference_agrees_with_the_code():
    found = faults(ENTRIES, public_names())

    assert not found, "Mend docs/reference:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("Retry", "limit=3", "limit=4", "Retry: the signature is"),
        ("Retry", "| `backoff` |", "| `pause` |", "Retry: the argument backoff is not described."),
        ("Retry", "| `backoff` |", "| `backoff`, `pause` |", "Retry: there is no argument pause."),
        ("Execution", "here=False", "here=True", "Execution: restart("),
        ("Execution", "`id`, ", "", "Execution: the member id has no entry."),
        ("Execution", "`id`, ", "`id`, `number`, ", "Execution: there is no member number."),
    ],
)
def test_a_wrong_entry_is_noticed(name, old, new, fault):
    text = dict(ENTRIES)[name].replace(old, new)

    assert any(each.startswith(fault) for each in faults([(name, text)], {name: public_names()[name]}))


def test_a_missing_and_an_invented_name_are_noticed():
    assert faults([("Stride", "")], {"REPEAT": None}) == ["REPEAT has 0 entries.", "Stride is no public name."]


def imports_of(path):
    """Each (module, name) that a file imports. The name is None for `import module`."""
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.ImportFrom):
            yield from ((statement.module or "", alias.name) for alias in statement.names)
        elif isinstance(statement, ast.Import):
            yield from ((alias.name, None) for alias in statement.names)


def test_the_example_app_imports_only_public_names():
    """Users copy from it."""
    imports = {each for path in ROOT.glob("workers/**/*.py") for each in imports_of(path)}
    ours = {(module, name) for module, name in imports if module.startswith("batch_celery")}

    assert ("batch_celery.items", "CsvReader") in ours
    assert {module for module, _ in ours} <= set(MODULES)
    assert [(module, name) for module, name in ours if name not in import_module(module).__all__] == []
