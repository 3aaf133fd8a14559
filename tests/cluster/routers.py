"""Routers for `task_routes`, written with only the app's own tasks in mind."""


def by_tenant(name, args, kwargs, options, task=None, **_):
    return {"queue": kwargs["tenant"]}
