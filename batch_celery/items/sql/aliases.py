"""Short names for the SQLAlchemy types that this package passes around, whatever their values' Python types."""

from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

Column: TypeAlias = sa.Column[Any]
Expression: TypeAlias = sa.ColumnElement[Any]
Condition: TypeAlias = sa.ColumnElement[bool]
Select: TypeAlias = "sa.Select[*tuple[Any, ...]]"
SqlType: TypeAlias = TypeEngine[Any]
