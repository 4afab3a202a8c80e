"""What someone is told who may not do what they asked."""

import pytest

import rainband


def test_a_refusal_says_whose_token_is_needed_and_names_no_rpc(team):
    with pytest.raises(rainband.RainbandError) as refusal:
        team.bo.add_user("cy")
    assert str(refusal.value) == "this needs an admin's token, not a user's token"
