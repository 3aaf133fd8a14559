"""Using the pages in a browser, as an operator would."""

from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support.waiting import wait_until


class Visitor:
    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def open(self, path):
        self.browser.get(f"{self.url}{path}")

    def text(self, selector="#batch-content"):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        return " ".join(self.browser.execute_script(script, selector).split())

    def sees(self, text, selector="#batch-content"):
        try:
            wait_until(lambda: text in self.text(selector), what=f"{text!r} in {selector}")
        except BaseException as error:
            error.add_note(self.text("body"))
            raise

    def find(self, selector):
        return wait_until(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector), what=selector)[0]

    def click(self, selector):
        def clicked():
            try:
                element = self.find(selector)
                self.browser.execute_script(
                    "arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", element
                )
                element.click()
            except StaleElementReferenceException:  # The page has just updated itself.
                return False
            return True

        wait_until(clicked, what=f"a click on {selector}")

    def submit(self, **values):
        """Fill in the action's form, and send it. True ticks a box."""
        for name, value in values.items():
            field = self.find(f'#action [name="{name}"]')
            if value is True:
                self.click(f'#action [name="{name}"]')
            elif field.tag_name == "select":
                Select(field).select_by_visible_text(value)
            else:  # The order in which a date is typed depends on the browser's language.
                self.browser.execute_script("arguments[0].value = arguments[1]", field, value)
        self.click("#submit")
