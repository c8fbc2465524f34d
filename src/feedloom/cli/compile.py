"""Compile every kernel into the disk cache, so that no later start has to.

Run it when you build an image, while the install is writable. The cache is specific to the CPU model.
"""

from argparse import ArgumentParser, Namespace

from feedloom.cli import kernel_loading
from feedloom.errors import ConfigError, InputError
from feedloom.kernels import compilation
lazy from feedloom.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"processes (default: one for each core, at most {kernel_loading.MAX_DEFAULT_JOBS})"
    parser.add_argument("--jobs", type=int, metavar="N", help=help_text)


def run_command(args: Namespace) -> None:
    if args.jobs is not None and args.jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {args.jobs}")
    try:
        with terminal.show_progress() as progress, compilation.require_cache():
            kernels = kernel_loading.import_kernels()
            for index, _ in enumerate(kernel_loading.load_each(kernels), 1):
                progress("Compiling", index, len(kernels))
    except compilation.CacheUnavailableError as error:
        raise ConfigError(f"cannot compile, because {error}; set NUMBA_CACHE_DIR to a writable directory") from None
    terminal.print_result(f"The cache has all {len(kernels)} kernels.")
