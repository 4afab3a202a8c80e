"""What a sweep's pages offer to whom."""

from tests.support.commands import write_model


def test_only_the_owner_and_admins_are_offered_stop_and_restart(team, tmp_path):
    keys = {"workers": 2, "min_workers": 2, "sweep": {"space": {"seed": [1, 2]}}}  # so it waits
    sweep = team.ada.sweep({"model": str(write_model(tmp_path))} | keys)
    sweep.stop(2)
    try:
        for name, token in (team.tokens | {"admin": team.cluster.token}).items():
            bearer = {"Authorization": f"Bearer {token}"}
            listing, page = (
                team.request(path, **bearer).content.decode()
                for path in ("/sweeps", f"/sweeps/{sweep.id}")
            )
            assert ">ada</td>" in listing
            assert "by ada" in page
            offered = [f">{label}</button>" in page for label in ("Stop all", "Stop", "Restart")]
            assert offered == [name != "bo"] * 3, name
    finally:
        sweep.stop()
        sweep.wait(60)
        sweep.delete()
