"""The largest input that is accepted. Each limit is checked before the memory or time is spent."""

MAX_CLASSES = 10_000
MAX_RECORDS = 10**8  # in a Dataset
MAX_SIDE = 4096  # of the images that a model gets; a longer one may have as many pixels as this square
MAX_FILE_PIXELS = 8192**2  # of a picture before it is resized
MAX_ARRAY_BYTES = 8 * 2**30  # of one array in an .npz file


def check_class_count(count: int, name: str) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"{name} has {count:,} classes, over the limit of {MAX_CLASSES:,}: "
            "check that the labels are classes and not identifiers, or merge some"
        )


def check_image_size(height: int, width: int, name: str) -> None:
    if height * width > MAX_SIDE**2:
        raise ValueError(f"{name} has {height} x {width} pixels, over the limit of {MAX_SIDE} x {MAX_SIDE}: shrink it")
