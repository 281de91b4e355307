"""What becomes of an error in a tool or child: a result for the model, or the end of the run."""

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, is_invalid_resume

from schemakit.graph import GraphRun, Task
from schemakit.writes.masked_errors import masked_error
from schemakit.writes.redacted import masked_content

_ENDS_RUN = "_schemakit_ends_run"
_ERROR_END = 5000


def error_text(run: GraphRun, text: str) -> str:
    """With no secret in it, and short enough to be stored and sent. The advice is at the end, so that stays."""
    text = run.mask(text)
    return text if len(text) <= 2 * _ERROR_END else f"{text[:_ERROR_END]} [...] {text[-_ERROR_END:]}"


def is_fatal(error: BaseException, task: Task) -> bool:
    """Whether an error is not a tool's doing, and so is no result for the model."""
    if isinstance(error, ExceptionGroup) and any(is_fatal(inner, task) for inner in error.exceptions):
        return True
    return reaches_root(error, task) or _ENDS_RUN in vars(error)


def reaches_root(error: BaseException, task: Task) -> bool:
    """A pause, a refused answer or a failure of storage is not a child's failure either."""
    saver = task.run.saver
    unsaved = saver is not None and saver.failure is error
    return unsaved or isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def without_secrets(error: BaseException, task: Task) -> BaseException:
    """The error itself, masked, or a stand-in if it cannot be changed."""
    return masked_error(error, task.run.new_mask())


def masked_result(result: ToolMessage, task: Task) -> ToolMessage:
    """The result of a failed call, whose text a tool or middleware may have taken from an error."""
    return masked_content(result, task.run.new_mask())


def ending_the_run(error: Exception) -> None:
    """Mark an error of middleware's own, which is no result for the model."""
    vars(error)[_ENDS_RUN] = True
