// Keeps a page current by fetching it again and changing only what differs, so that scrolling, focus and open
// tracebacks stay as they are.
(function () {
  "use strict";

  const RATE_WINDOW = 10;
  const DOUBLE_CLICK = 3000;
  const content = document.getElementById("batch-content");
  const indicator = document.getElementById("batch-refresh");
  let samples = [];
  let sentAt = -Infinity;

  function patch(old, fresh) {
    if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
      old.replaceWith(fresh);
    } else if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    } else {
      for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
        const value = fresh.getAttribute(name);
        if (name === "open" || value === old.getAttribute(name)) continue;
        if (value === null) old.removeAttribute(name);
        else old.setAttribute(name, value);
      }
      const had = [...old.childNodes];
      const has = [...fresh.childNodes];
      has.forEach((child, index) => (had[index] ? patch(had[index], child) : old.append(child)));
      had.slice(has.length).forEach((child) => child.remove());
    }
  }

  function showRate() {
    const rate = document.getElementById("rate");
    if (!rate) return;
    const last = { at: Number(rate.dataset.at), items: Number(rate.dataset.items) };
    samples = samples.filter((sample, index) => last.at - sample.at <= RATE_WINDOW || index === samples.length - 1);
    const first = samples[0];
    if (first && last.items && last.at > first.at) {
      const value = (last.items - first.items) / (last.at - first.at);
      rate.textContent = value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }) + " items/s now";
    }
    samples.push(last);
  }

  function showState(live) {
    indicator.firstElementChild.className = "status-dot status-dot-" + (live ? "live" : "error");
    indicator.lastElementChild.textContent = live ? "Live" : "Not updating";
  }

  async function refresh() {
    const began = performance.now();
    if (!document.hidden) {
      try {
        // Built from parts, since fetch refuses an address that has credentials in it.
        const response = await fetch(location.origin + location.pathname + location.search, { redirect: "error" });
        if (!response.ok) throw new Error(response.statusText);
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        patch(content, page.getElementById(content.id));
        showRate();
        showState(true);
      } catch {
        showState(false);
      }
    }
    schedule(performance.now() - began);
  }

  // A page that is slow to make is asked for less often.
  function schedule(took) {
    const seconds = Number(content.dataset.refresh);
    indicator.hidden = !seconds;
    if (seconds) setTimeout(refresh, Math.max(seconds * 1000, Math.min(took * 4, 30000)));
  }

  content.addEventListener("submit", (event) => {
    // The server does nothing twice in any case. This only spares a double click the page that says so.
    if (event.target.method !== "post") return;
    if (event.timeStamp - sentAt < DOUBLE_CLICK) event.preventDefault();
    else sentAt = event.timeStamp;
  });

  showRate();
  schedule(0);
})();
