"""A pipeline's unread notices. Anyone may add one. Only the holder of the pipeline's lock removes them."""

from collections.abc import Collection

import sqlalchemy as sa

from batch_celery.pipelines.rules.notices import Notice, SubmitNotice
from batch_celery.pipelines.store import formats
from batch_celery.pipelines.store.tables import notices


def post(connection: sa.Connection, pipeline_id: int, notice: Notice) -> None:
    connection.execute(notices.insert(), formats.dump_notice(notice) | {"pipeline_id": pipeline_id})


def read(connection: sa.Connection, pipeline_id: int, *conditions: sa.ColumnElement[bool]) -> dict[int, Notice]:
    """The notices by id, the oldest first."""
    query = sa.select(notices).where(notices.c.pipeline_id == pipeline_id, *conditions).order_by(notices.c.id)
    return {row.id: formats.load_notice(row._asdict()) for row in connection.execute(query).all()}


def submissions(connection: sa.Connection, pipeline_id: int, names: Collection[str]) -> list[SubmitNotice]:
    """The unread submissions of children with these names."""
    found = read(connection, pipeline_id, notices.c.kind == formats.SUBMIT, notices.c.name.in_(names))
    return [each for each in found.values() if isinstance(each, SubmitNotice)]


def is_empty(connection: sa.Connection, pipeline_id: int) -> bool:
    return connection.scalar(sa.select(notices.c.id).filter_by(pipeline_id=pipeline_id).limit(1)) is None


def discard(connection: sa.Connection, notice_ids: Collection[int]) -> None:
    # One by one: given a list, MySQL may scan the table and wait for a notice that a step has yet to commit.
    if notice_ids:
        gone = notices.delete().where(notices.c.id == sa.bindparam("notice"))
        connection.execute(gone, [{"notice": each} for each in notice_ids])


def clear(connection: sa.Connection, pipeline_id: int) -> None:
    query = sa.select(notices.c.id).filter_by(pipeline_id=pipeline_id).order_by(notices.c.id)
    discard(connection, connection.scalars(query).all())
