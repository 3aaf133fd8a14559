"""Readers and writers."""

from batch_celery.items.composite import MultiWriter, RoutingWriter
from batch_celery.items.files.control import Control, FromHeader, FromTrailer
from batch_celery.items.files.csv.params import CsvOptions, ExistingFile
from batch_celery.items.files.csv.reader import CsvReader
from batch_celery.items.files.excel.reader import ExcelReader
from batch_celery.items.files.file_partitioners import byte_ranges, one_per_file
from batch_celery.items.files.fixed_width.records import RecordLayout
from batch_celery.items.files.fixed_width_reader import FixedWidthReader
from batch_celery.items.files.jsonl_reader import JsonLinesReader
from batch_celery.items.files.uploads import FileOrUrl, UploadOptions
from batch_celery.items.files.writing.fixed_width_writer import FixedWidthWriter
from batch_celery.items.files.writing.writers import CsvWriter, JsonLinesWriter
from batch_celery.items.files.xml.reader import XmlReader
from batch_celery.items.paged import PagedReader
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.items.sql.orm_writer import OrmWriter
from batch_celery.items.sql.partitioners import date_ranges, in_range, key_ranges
from batch_celery.items.sql.sql_reader import SqlReader
from batch_celery.items.sql.table_writer import TableWriter
from batch_celery.items.table_import import TableName, prepare_table
from batch_celery.items.table_types import find_table, row_type_of
from batch_celery.items.totals import Totals
from batch_celery.model.item_protocols import BadRecord, BatchReader, Origin, Reader, Writer
from batch_celery.model.keys import Group
from batch_celery.runtime.keyed.groups import Grouped

__all__ = [
    "BadRecord",
    "BatchReader",
    "Control",
    "CsvOptions",
    "CsvReader",
    "CsvWriter",
    "ExcelReader",
    "ExistingFile",
    "FileOrUrl",
    "FixedWidthReader",
    "FixedWidthWriter",
    "FromHeader",
    "FromTrailer",
    "Group",
    "Grouped",
    "JsonLinesReader",
    "JsonLinesWriter",
    "MultiWriter",
    "Origin",
    "OrmWriter",
    "PagedReader",
    "Reader",
    "RecordLayout",
    "RoutingWriter",
    "SqlReader",
    "TableName",
    "TableWriter",
    "Totals",
    "UnfitValue",
    "UploadOptions",
    "Writer",
    "XmlReader",
    "byte_ranges",
    "date_ranges",
    "find_table",
    "in_range",
    "key_ranges",
    "one_per_file",
    "prepare_table",
    "row_type_of",
]
