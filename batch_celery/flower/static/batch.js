// Keeps a page current by fetching it again and changing only what differs, so that scrolling, focus and open
// tracebacks stay as they are.
(function () {
  "use strict";

  const RATE_WINDOW = 10;
  const DOUBLE_CLICK = 3000;
  const OVERDUE = 5000;
  const GIVE_UP = 40000;
  const LONG_NAME = /\w{16}/;
  const content = document.getElementById("batch-content");
  const indicator = document.getElementById("batch-refresh");
  let samples = [];
  let sentAt = -Infinity;

  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    } else {
      for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
        const value = fresh.getAttribute(name);
        if (name === "open" || value === old.getAttribute(name)) continue;
        if (value === null) old.removeAttribute(name);
        else old.setAttribute(name, value);
      }
      patchChildren(old, fresh);
    }
  }

  // A child with an id is paired by that, so a new row leaves the other rows alone. The rest are paired in order.
  function patchChildren(old, fresh) {
    const unpaired = new Map();
    const key = (node) => `${node.nodeName} ${node.id ?? ""}`;
    for (const child of old.childNodes) {
      if (!unpaired.has(key(child))) unpaired.set(key(child), []);
      unpaired.get(key(child)).push(child);
    }
    const wanted = [...fresh.childNodes].map((child) => {
      const kept = unpaired.get(key(child))?.shift();
      if (kept) patch(kept, child);
      return kept ?? child;
    });
    [...unpaired.values()].flat().forEach((child) => child.remove());

    // An element that is moved loses its focus and its scrolling, so what stands before it gives way instead.
    let next = old.firstChild;
    for (const child of wanted) {
      const stays = child.parentNode === old && child.nodeType === Node.ELEMENT_NODE;
      const hasFocus = stays && child.contains(document.activeElement);
      while (stays && next !== child && (hasFocus || next.nodeType !== Node.ELEMENT_NODE)) {
        next = next.nextSibling;
        next.previousSibling.remove();
      }
      if (child === next) next = next.nextSibling;
      else old.insertBefore(child, next);
    }
  }

  // On a phone a row is a card, in which each cell needs its column's heading.
  function labelCells(root) {
    for (const table of root.querySelectorAll(".batch-table")) {
      const headings = [...(table.tHead?.rows[0]?.cells ?? [])].map((cell) => cell.textContent.trim());
      for (const cell of table.querySelectorAll(":scope > tbody > tr > td:not([colspan])")) {
        const isBlank = !cell.textContent.trim() && !cell.querySelector("input, svg, [style]");
        cell.toggleAttribute("data-blank", isBlank);
        if (headings[cell.cellIndex]) cell.dataset.label ??= headings[cell.cellIndex];
      }
    }
  }

  // A browser takes a long_name for one word, and would break it at any letter.
  function allowBreaks(root) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const found = [];
    while (walker.nextNode()) {
      const text = walker.currentNode;
      if (LONG_NAME.test(text.data) && !text.parentElement.closest("svg, select, textarea, pre")) found.push(text);
    }
    for (const text of found) {
      const [first, ...rest] = text.data.split(/(?<=[a-z\d]_)/i);
      text.replaceWith(first, ...rest.flatMap((part) => [document.createElement("wbr"), part]));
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

  function showState(text) {
    indicator.firstElementChild.className = "status-dot status-dot-" + (text === "Live" ? "live" : "error");
    indicator.lastElementChild.textContent = text;
  }

  async function show(response) {
    if (response.type === "opaqueredirect" || response.status === 401) {
      showState("Not updating: reload to sign in");
    } else if (!response.ok) {
      showState("Not updating");
    } else if (document.getElementById("refusal")) {
      location.reload(); // The real page has stylesheets of its own.
    } else {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      labelCells(page);
      allowBreaks(page.getElementById(content.id));
      patch(content, page.getElementById(content.id));
      showRate();
      showState("Live");
    }
  }

  async function refresh() {
    const began = performance.now();
    if (!document.hidden) {
      // A slow answer is still waited for, but the page stops calling itself live.
      const overdue = setTimeout(showState, OVERDUE, "Not updating");
      try {
        // Built from parts, since fetch refuses an address that has credentials in it.
        const address = location.origin + location.pathname + location.search;
        await show(await fetch(address, { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP) }));
      } catch {
        showState("Not updating");
      }
      clearTimeout(overdue);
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

  labelCells(content);
  allowBreaks(content);
  showRate();
  schedule(0);
})();
