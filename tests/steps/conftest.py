import pytest
import sqlalchemy as sa

from tests.steps.ledger import Base, Entry


@pytest.fixture
def stored(db):
    """Creates the table of entries, and returns a function that gives its committed ids."""
    Base.metadata.create_all(db)

    def ids():
        with db.connect() as connection:
            return list(connection.scalars(sa.select(Entry.id).order_by(Entry.id)))

    return ids
