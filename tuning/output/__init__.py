"""The one owner of output folders and output files. Every command writes its results through this package.

A command changes only files that it wrote and that are as it left them, which a folder's `manifest` tells. Work is
always done in a local folder. For a remote address that is a `mirror` of the `store`, held under a `lease`.
"""

from outrider.tuning.output.file import OutputFile, create_file
from outrider.tuning.output.folder import OutputFolder, check_training_out, input_files, open_for_reading, open_output

__all__ = [
    "OutputFile",
    "OutputFolder",
    "check_training_out",
    "create_file",
    "input_files",
    "open_for_reading",
    "open_output",
]
