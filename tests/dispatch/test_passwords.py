from batch_celery import Tasklet
from tests.support.waiting import wait_until


def test_a_partition_that_is_named_by_its_url_leaks_no_password_to_events_or_logs(start, monitor):
    batch, worker = start(args=["-E"])
    state = monitor(batch.app)

    execution = batch.launch("shards").wait(60)

    (partition,) = execution.steps["shard"].partitions
    task = wait_until(lambda: (t := state.tasks.get(partition.task_id)) and t.args and t, what="the task's events")
    assert task.args == f"(execution={execution.id}, partition='postgresql://app:***@db/one')"
    assert "hunter2" not in worker.wait_for_log("shards.shard[postgresql://app:***@db/one] failed")


def test_a_password_is_hidden_whatever_its_setting_is_called(sqlite_batch):
    def connect(ctx):
        raise ValueError(f"refused: PGPASSWORD={'hunter2'} db_password={'hunter2'} user=app")

    error = sqlite_batch.job("connect", Tasklet("connect", connect)).run().error

    assert error.message == "refused: PGPASSWORD=*** db_password=*** user=app"
