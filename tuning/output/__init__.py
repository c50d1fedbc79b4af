"""Output folders and output files. Every command writes its results through this package.

A command changes only files that it wrote and that are as it left them, which the folder's manifest records. A command
always works in a local folder. For a remote address, that folder is a mirror of the store (see `remote.py`).
"""

from outrider.tuning.output.file import OutputFile, create_file
from outrider.tuning.output.folder import OutputFolder, input_files, open_for_reading, open_output

__all__ = ["OutputFile", "OutputFolder", "create_file", "input_files", "open_for_reading", "open_output"]
