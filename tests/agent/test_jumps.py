from langchain.agents.middleware import after_agent, before_model
from pydantic import BaseModel

from schemakit.testing import call
from tests.agent.support import scripted


class Report(BaseModel):
    score: int


def test_a_bad_output_counts_once_however_often_middleware_jumps_back(drive):
    visits = []

    @before_model(can_jump_to=["model"])
    def circle(state, runtime):
        visits.append(1)
        return {"jump_to": "model"} if len(visits) % 2 else None

    agent = scripted([call("Report")] * 3 + [Report(score=1)], output_schema=Report, plugins=[circle])
    assert drive(agent).run("go").output.score == 1


def test_an_output_that_middleware_sends_back_is_asked_for_again(drive):
    @after_agent(can_jump_to=["model"])
    def picky(state, runtime):
        return {"jump_to": "model"} if state["final_output"].score < 2 else None

    agent = scripted([Report(score=1), Report(score=2)], output_schema=Report, plugins=[picky])
    assert drive(agent).run("go").output.score == 2
