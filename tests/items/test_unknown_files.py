"""The parts from which a job that loads unknown CSV files is built. test_import_csv.py covers them together."""

from decimal import Decimal

import pytest
import sqlalchemy as sa

from batch_celery import Flow, StepError, tasklet
from batch_celery.items import CsvOptions, CsvReader, ExistingFile, find_table, prepare_table, row_type_of
from tests.items.file_support import read_all, save


def test_a_row_type_follows_the_columns_of_a_table(tmp_path):
    table = sa.Table(
        "fees",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("fee", sa.Numeric(5, 2), nullable=False),
        sa.Column("note", sa.Text),
        sa.Column("twice", sa.Integer, sa.Computed("fee * 2"), nullable=False),
    )
    good, bad = read_all(CsvReader(save(tmp_path, "fee,note\n1.50,\n1.5055,x\n"), row_type_of(table)))
    assert good == {"fee": Decimal("1.50"), "note": None}
    assert "only 2 decimal places" in bad


def test_options_are_picked_from_other_parameters(tmp_path):
    options = CsvOptions.from_params({"delimiter": "tab", "columns": "a, b", "table": "t"})
    assert read_all(options.make_reader(save(tmp_path, "x,1\ty\n"))) == [{"a": "x,1", "b": "y"}]


def test_one_job_can_prepare_two_tables(sqlite_batch, tmp_path):
    path = save(tmp_path, "a,b\nx,y\n")

    @tasklet(transactional=False)
    def prepare(ctx):
        with pytest.raises(StepError, match="There is no table 'one'"):
            find_table(ctx.connection, "one")
        for name in ("one", "two"):
            prepare_table(ctx, path, name, CsvOptions(), state_key=name)
        ctx.job_state["columns"] = find_table(ctx.connection, "two").columns.keys()

    assert sqlite_batch.job("two_tables", prepare).run().job_state["columns"] == ["a", "b"]


def test_a_file_parameter_is_checked_only_at_launch(sqlite_batch, tmp_path):
    class Params(CsvOptions):
        path: ExistingFile

    archive = tasklet(name="archive")(lambda ctx: ctx.params.path.unlink())
    report = tasklet(name="report")(lambda ctx: ctx.job_state.update(name=ctx.params.path.name))
    job = sqlite_batch.job("archive", Flow(archive, report), params=Params)
    assert job.run({"path": save(tmp_path, "a\n")}).job_state["name"] == "in.csv"
