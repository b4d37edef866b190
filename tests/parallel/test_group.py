"""Three gloo processes run every loop together, and then as a pair and a single. The tests compare what they saved."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, slow_case
from tests.launch import on_ranks
from tests.parallel import loops
from tests.parallel.loops import CASES, Team

pytestmark = pytest.mark.xdist_group("group")
RESUMED = "sgd", "adamw", "grouped"


def name_of(case):
    return " ".join([case[0].__name__, *case[1:]])


def world_cases(slow):
    return CASES if slow else [*CASES[::2], (loops.own_state,)]


def subgroup_cases(slow):
    return CASES if slow else CASES[::8]


def main(folder):
    groups = {"world": dist.group.WORLD, "subgroups": dist.new_subgroups_by_enumeration([[0, 2], [1]])[0]}
    world, part = (Team(group, folder) for group in groups.values())
    # First, so that all else shows that the group still works after each of them.
    results = {name: (loops.message_of(mistake), text) for name, (mistake, text) in loops.mistakes(world).items()}
    slow = (folder / "slow").exists()
    for kind, cases in (("world", world_cases(slow)), ("subgroups", subgroup_cases(slow))):
        team = partial(Team, groups[kind], folder)
        results |= {(kind, name_of(case)): case[0](team(), *case[1:]) for case in cases}
    results |= {rule: [loops.resumed(*teams, rule) for teams in ((world, part), (part, world))] for rule in RESUMED}
    results["exchanges"] = [loops.exchanges(team) for team in (world, part)]
    state = world.unroll(world.loss, world.start, world.x, loops.rules(world)["grouped"]).state["parts"]
    return results | {"rows": [len(state[key]["momentum_buffer"].to_local()) for key in ("0.weight@3", "2.weight@24")]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, slow):
    folder = tmp_path_factory.mktemp("group")
    if slow:
        (folder / "slow").touch()
    return on_ranks("tests.parallel.test_group", 3, folder)


@pytest.mark.parametrize("case", [c if c in world_cases(False) else slow_case(c) for c in CASES], ids=name_of)
def test_equals_one_process(ranks, case, tmp_path, slow):
    expected = case[0](Team(None, tmp_path), *case[1:])
    subgroups = [("subgroups", [0, 2]), ("subgroups", [1])] if case in subgroup_cases(slow) else []
    for kind, members in [("world", [0, 1, 2]), *subgroups]:
        first, *others = (ranks[rank][kind, name_of(case)] for rank in members)
        assert_close(first, expected, rtol=1e-10, atol=1e-12)
        assert_identical(others, [first] * len(others))


@pytest.mark.parametrize("rule", RESUMED)
def test_a_checkpoint_resumes_on_another_number_of_ranks(ranks, rule):
    team = Team(None, None)
    expected = fp.unroll(team.loss, team.start, team.x, loops.rules(team)[rule]).vector
    assert_close([rank[rule] for rank in ranks], [[expected] * 2] * 3, rtol=1e-10, atol=1e-12)


def test_traffic_is_as_the_manual_says(ranks):
    assert ranks[0]["exchanges"] == [{"first_order": 2 * 5 + 2, "full": 4 * 5 + 2, "recompute": 6 * 5 + 2}] * 2


def test_each_rank_holds_its_rows_of_the_state(ranks):
    assert [rank["rows"] for rank in ranks] == [[2, 1], [2, 1], [1, 0]]


@pytest.mark.parametrize("name", loops.mistakes(Team(None, None)))
def test_a_mistake_raises_on_every_rank(ranks, name):
    for message, expected in (rank[name] for rank in ranks):
        assert expected in message


@pytest.mark.parametrize(("group", "message"), [("gloo", "must be a process group"), (-100, "this rank as a member")])
def test_bad_groups(group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.unroll(lambda w, _: w.sum(), torch.ones(2), [0], fp.sgd(), group=group)
