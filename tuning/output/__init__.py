"""The one owner of output folders and output files. Every command writes its results through this package.

A command changes only files that it wrote and that are as it left them, which a folder's `manifest` tells. Work is
always done in a local folder. For a remote address that is a `mirror` of the `store`, held under a `lease`.
"""

from outrider.tuning.output.file import OutputFile, create_file
from outrider.tuning.output.folder import Output
from outrider.tuning.output.inputs import check_training_out, input_files
from outrider.tuning.output.opening import fetched, open_output

__all__ = ["Output", "OutputFile", "check_training_out", "create_file", "fetched", "input_files", "open_output"]
