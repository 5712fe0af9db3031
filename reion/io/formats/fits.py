"""Reading FITS files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpc.errors import BadInput
from reion.io.dataset import Dataset, Variable, find_declared_unit
from reion.io.formats.columns import build_table


@contextmanager
def open_fits(path: Path, **options: Any) -> Iterator[Any]:
    """Yield astropy's `HDUList`, opened with `options`. Errors from a truncated or corrupt file become BadInput."""
    from astropy.io import fits

    try:
        # astropy warns of keywords and units that are not in the standard.
        with warnings.catch_warnings(action="ignore"), fits.open(path, **options) as hdus:
            yield hdus
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, IndexError, EOFError, fits.VerifyError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"{path} is not a whole FITS file ({reason})") from None


def read_fits(path: Path, memory_map: bool = False) -> list[Dataset]:
    """Return a dataset for each HDU: a table, one image under its lower-case HDU name, or no variable.

    The attributes are the primary header overlaid by the HDU's. An image's own attributes are its astropy `Header`.
    """
    with open_fits(path, memmap=memory_map and None) as hdus:  # with None, astropy maps all but scaled images
        return [_read_hdu(str(path), hdu, hdus[0].header) for hdu in hdus]


def _read_hdu(source_name: str, hdu: Any, primary_header: Any) -> Dataset:
    from astropy.io import fits

    keywords = dict(primary_header) | dict(hdu.header) | {"EXTNAME": hdu.name}
    if isinstance(hdu, fits.BinTableHDU | fits.TableHDU):
        from astropy.table import Table

        table = Table.read(hdu, unit_parse_strict="silent")
        return build_table(source_name, table.colnames, list(table.itercols()), keywords | table.meta)
    dataset = Dataset(source_name, {}, {key.lower(): value for key, value in keywords.items()})
    if hdu.is_image and hdu.data is not None:
        unit = find_declared_unit(hdu.header)
        dataset.variables[hdu.name.lower()] = Variable(hdu.name, hdu.data, unit, attributes=hdu.header)
    return dataset


def get_extension_name(dataset: Dataset) -> str:
    """Return the lower-case name of the HDU that `dataset` was read from, or ""."""
    return str(dataset.attributes.get("extname", "")).strip().lower()
