"""The largest input that is taken. Headers are held against it before any pixel is read."""

from ..errors import InputError

MOST_SECTIONS = 100_000  # or frames
MOST_CHANNELS = 1024
MOST_PIXELS = 2**36  # of a plane that is stored in tiles: 262,144 a side
MOST_WHOLE = 2**33  # bytes of what must be read at once: any other plane, or a volume


def check_count(name: object, count: int) -> None:
    if count > MOST_SECTIONS:
        raise InputError(f"{name}: has {count:,} planes or frames; the limit is {MOST_SECTIONS:,}")


def check_plane(name: object, width: int, height: int, channels: int) -> None:
    if channels > MOST_CHANNELS:
        raise InputError(f"{name}: has {channels:,} channels; the limit is {MOST_CHANNELS:,}")
    if width * height > MOST_PIXELS:
        raise InputError(f"{name}: is {width:,}×{height:,} pixels; the limit is {MOST_PIXELS:,}")


def check_whole(name: object, size: int) -> None:
    if size > MOST_WHOLE:
        raise InputError(
            f"{name}: would take {size / 2**30:,.0f} GiB at once, and the limit is "
            f"{MOST_WHOLE >> 30}; sections may be larger in a tiled TIFF or OME-Zarr"
        )
