from tests.soak.rounds import run_round


def test_random_faults_leave_no_lost_row_duplicate_row_or_stuck_job(tmp_path, postgres, mariadb, redis_server):
    result = run_round(tmp_path, 1, 15, postgres.start(), mariadb.start(), redis_server.start())

    assert result.problems == []
    assert result.takeovers > 0 and result.instances >= 4
