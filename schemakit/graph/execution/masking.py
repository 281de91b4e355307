"""Keeping a run's secrets out of callbacks and out of the log."""

import logging
from collections.abc import Callable

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig

from schemakit.graph.child_redaction import ChildRedactor
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.execution.screened_handler import Screen, screened
from schemakit.graph.execution.task import Task
from schemakit.writes.mask import Mask
from schemakit.writes.masked_errors import masked_error


class ErrorMasker(BaseCallbackHandler):
    """The first handler of a task. It masks an error of any model, tool or chain before the others are shown it."""

    run_inline = ignore_chat_model = ignore_custom_event = True

    def __init__(self, new_mask: Callable[[], Mask]) -> None:
        self.new_mask = new_mask

    def on_chain_error(self, error: BaseException, **details: object) -> None:
        masked_error(error, mask := self.new_mask())
        if isinstance(response := details.get("response"), LLMResult):  # LangChain adds the provider's answer.
            for generation in (each for choices in response.generations for each in choices):
                if about := getattr(getattr(generation, "message", None), "response_metadata", None):
                    about.update(mask.within(about))

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error


def hiding_secrets(config: RunnableConfig, run: GraphRun) -> RunnableConfig:
    """The config of a task that callbacks observe."""
    manager = config.get("callbacks")
    if not (isinstance(manager, BaseCallbackManager) and run.new_mask()):
        return config
    manager, masker = manager.copy(), ErrorMasker(run.new_mask)
    screen = Screen(run.marks, run.new_mask, run.reported, run.watched.show)
    for handlers in (manager.handlers, manager.inheritable_handlers):  # A child's knows its parents' secrets too.
        others = [each for each in handlers if not isinstance(each, ErrorMasker)]
        shown = (screened(each, screen) if run.marks and type(each) is not ChildRedactor else each for each in others)
        handlers[:] = [masker, *shown]
    return {**config, "callbacks": manager}


def _mask_record(record: logging.LogRecord) -> bool:
    """Mask whatever is logged to "schemakit" inside a task."""
    if (task := Task.current()) and (mask := task.run.new_mask()):
        if (masked := mask(message := record.getMessage())) != message:
            record.msg, record.args = masked, ()
        if record.exc_info and (error := record.exc_info[1]):
            error = masked_error(error, mask)
            record.exc_info = type(error), error, record.exc_info[2]
            record.exc_text = mask(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("schemakit").addFilter(_mask_record)
