"""Tables whose cells have types: Excel workbooks and Parquet."""

import zipfile

import pandas as pd

from nmca_lightning._data.streams import check_size
from nmca_lightning._notices import notify, some
from nmca_lightning._readers.grid import HEAD_ROWS, find_layout, make_table
from nmca_lightning._readers.source import Options, Source, reading
from nmca_lightning.errors import InputError
from nmca_lightning.views.cells import MISSING_TEXT, decimal_mark, is_number
from nmca_lightning.views.tables import Table

_MAX_WORKBOOK_BYTES = 2**29


def _sheet_table(cells: pd.DataFrame, origin: str, options: Options) -> Table | None:
    """The sheet's table; None for a sheet of notes."""
    head = [[str(cell).strip() for cell in row] for row in cells.to_numpy()[:HEAD_ROWS]]
    filled = [row for row in head if any(row)]
    if len(filled) < 2:
        return None
    layout = find_layout(head, origin, options)
    body = cells.iloc[layout.start :]
    body = body.mask(body.isin([*MISSING_TEXT, *options.missing_text])).infer_objects()
    texts = [cell for cell in body[:HEAD_ROWS].to_numpy(object).flat if isinstance(cell, str)]
    decimal = options.decimal or decimal_mark(filter(is_number, texts), origin)
    return make_table(body, layout.names, origin, options, decimal)


def read_workbook(source: Source, options: Options) -> dict[str, Table]:
    """The table on each sheet that is visible or was asked for, by the sheet's name."""
    with reading(source.path, "an Excel workbook"):
        with zipfile.ZipFile(source.path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_WORKBOOK_BYTES:
                raise InputError(f"{source.path} unpacks to over 512 MiB; save it as CSV")
        with pd.ExcelFile(source.path, "openpyxl") as file:
            hidden = [
                sheet.title
                for sheet in file.book.worksheets
                if sheet.sheet_state != "visible"
                and sheet.title.casefold() not in options.named_sheets
            ]
            shown = [name for name in file.sheet_names if name not in hidden]
            sheets = pd.read_excel(file, shown, header=None, dtype=object, na_filter=False)
    if hidden:
        notify(f"{source.path}: left out the hidden sheets {some(hidden)}; name one to read it")
    tables = {}
    for name, cells in sheets.items():
        origin = f"{source.path}:{name}" if len(sheets) > 1 else str(source.path)
        if table := _sheet_table(cells, origin, options):
            tables[name] = table
    if not tables:
        raise InputError(f"{source.path} has no data rows")
    return tables


def read_parquet(source: Source, options: Options) -> dict[str, Table]:
    import pyarrow.parquet

    with reading(source.path, "Parquet"), pyarrow.parquet.ParquetFile(source.path) as file:
        check_size((file.metadata.num_rows, file.metadata.num_columns), str(source.path))
        frame = file.read(use_pandas_metadata=True).to_pandas()
    names = [str(name) for name in frame.columns]
    indexed = not frame.index.equals(pd.RangeIndex(len(frame))) or frame.index.name is not None
    return {"": make_table(frame, names, str(source.path), options, indexed=indexed)}
