"""The one way to change anything. A GET shows the action's form, and a POST carries it out at most once."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress

from tornado import web

from batch_celery.engine import receipts
from batch_celery.engine.history import acting
from batch_celery.errors import BatchError, InvalidAction, RepositoryUnavailable
from batch_celery.flower.actions.forms import Form, Invalid, Values
from batch_celery.flower.guards import Page
from batch_celery.model import times
from batch_celery.model.text import redact

_TOKEN = re.compile("[0-9]{1,12}-[0-9a-f]{32}")


class Action(Page):
    """A subclass defines `form` and `perform`. Both run in a thread, and get the groups of the route.

    Either refuses by raising a `BatchError`. "execution 44" in its message becomes a link.
    """

    def form(self, *path: str) -> Form:
        """Read how things stand. This is called again just before `perform`."""
        raise NotImplementedError

    def perform(self, values: Values, *path: str) -> str:
        """Act, and return the address of the result. The history gets the user and the reason by itself."""
        raise NotImplementedError

    def prepare(self) -> None:
        super().prepare()
        if not self._finished and (refusal := self.why_no_actions):
            self.refuse(*refusal)

    async def get(self, *path: str) -> None:
        await self._show(path, None, {})

    async def post(self, *path: str) -> None:
        try:
            self.redirect(await self.in_thread(self._handle, path), status=303)
        except Invalid as invalid:
            self.set_status(400)
            await self._show(path, self._entered(), invalid.errors)

    async def _show(self, path: Sequence[str], entered: Values | None, errors: Values) -> None:
        form, token = await self.in_thread(lambda: (self.form(*path), receipts.new_token(self.batch.repository)))
        if entered is not None:
            entered, errors = _withhold_secrets(form, entered, errors)
        self.render("batch_form.html", form=form, token=token, seen=_digest(form), entered=entered, errors=errors)

    def _handle(self, path: Sequence[str]) -> str:
        """Return where the browser goes next. After a refusal, too, reloading that page must repeat nothing."""
        repository, token = self.batch.repository, self._entered().get("_token", "")
        if not _TOKEN.fullmatch(token):
            raise web.HTTPError(400)
        address, receipt = self._way_back(), self.link("receipts", token)
        if not receipts.claim(repository, token, address):
            return receipt
        try:
            with receipts.turn(repository, address):
                form = self.form(*path)
                self._check_seen(form)
                address = self._perform(form, path)
        except (BatchError, Invalid) as error:
            if isinstance(error, RepositoryUnavailable):
                raise  # The action may have committed.
            receipts.settle(repository, token, receipts.Receipt(address, str(error)))
            if isinstance(error, Invalid):
                raise
            return receipt
        with suppress(RepositoryUnavailable):  # It has been done, and the operator must hear that.
            receipts.settle(repository, token, receipts.Receipt(address))
        return address

    def _perform(self, form: Form, path: Sequence[str]) -> str:
        entered, errors = self._entered(), {}
        values = {f.name: entered.get(f.name, "" if f.kind == "checkbox" else f.value) for f in form.fields}
        for field in form.fields:
            if field.required and not values[field.name].strip():
                errors[field.name] = "This is required."
            elif field.choices and values[field.name] not in ("", *field.choices):
                errors[field.name] = "Choose one of the values in the list."
        if form.warning and not entered.get("_confirmed"):
            errors["_confirmed"] = "Tick this box to go on."
        if errors:
            raise Invalid(errors)
        with acting(self.actor, entered.get("_reason")):
            return self.perform(values, *path)

    def _check_seen(self, form: Form) -> None:
        if self._entered().get("_seen") == _digest(form):
            return
        message = "Things have changed since you opened the form. Look at them before you try again."
        for last in form.history[-1:]:
            what = " ".join(filter(None, [last.action, last.detail]))
            where = f", on execution {last.execution_id}" if last.execution_id else ""
            message += f" The last action was {what}, by {last.by} at {times.show(last.at, self.capp.timezone)}{where}."
        raise InvalidAction(message)

    def _way_back(self) -> str:
        """It comes with the request, because a form that no longer applies cannot be made again."""
        address = self._entered().get("_back", "")
        return address if address.startswith(f"{self.home}/") and address.isprintable() else self.home

    def _entered(self) -> Values:
        """Tornado's own accessors would trim the text and replace some characters."""
        return {
            name: self.decode_argument(values[-1], name).replace("\r\n", "\n")
            for name, values in self.request.body_arguments.items()
        }


class Receipt(Page):
    """Says what became of a form that was refused, or sent again."""

    async def get(self, token: str) -> None:
        receipt = await self.in_thread(receipts.find, self.batch.repository, token)
        if receipt is None:
            raise web.HTTPError(404)
        self.render("batch_receipt.html", receipt=receipt)


def _withhold_secrets(form: Form, entered: Values, errors: Values) -> tuple[Values, Values]:
    """A secret is not sent back. Its field says so, or the next try would go on without it."""
    entered, errors = dict(entered), dict(errors)
    for field in form.fields:
        text = entered.get(field.name, "")
        if text and (field.kind == "password" or redact(text) != text):
            entered[field.name] = field.value
            errors[field.name] = f"{errors.get(field.name, '')} Enter this again. Secrets are not sent back.".lstrip()
    return entered, errors


def _digest(form: Form) -> str:
    last = [(entry.at.timestamp(), entry.action, entry.detail) for entry in form.history[-1:]]
    return hashlib.sha256(repr((form.state, last)).encode()).hexdigest()[:32]
