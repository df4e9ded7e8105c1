// A page that is opened as a file can fetch nothing, but it can load itself in a frame.
const IDLE_POLL_SECONDS = 10;
let frame = null;
let latestMain = null;
let latestStamp = null;
let nextPoll = 0;

function show() {
  const time = document.querySelector("#status time");
  time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  showSilence();
  readTrials();
  drawCharts();
}

function showSilence() {
  const { status, silence } = document.querySelector("#status").dataset;
  const seconds = (Date.now() - new Date(document.querySelector("#status time").dateTime)) / 1000;
  if (status === "running" && seconds > silence && document.querySelector("#silence").hidden) {
    document.querySelector("#silence").hidden = false;
    document.querySelector("#resume").open = true;
    document.title = document.title.replace(/running$/, "no news");
    Object.assign(document.querySelector(".badge"), { textContent: "No news", className: "badge interrupted" });
  }
}

// A served page is loaded again only if it has changed, since it has several megabytes.
async function mayHaveChanged() {
  if (!location.protocol.startsWith("http")) return true;
  const answer = await fetch(location.href, { method: "HEAD", cache: "no-store" }).catch(() => null);
  const before = latestStamp;
  latestStamp = answer?.ok ? (answer.headers.get("ETag") ?? answer.headers.get("Last-Modified")) : null;
  return !latestStamp || latestStamp !== before;
}

async function poll() {
  if (document.hidden || Date.now() < nextPoll) return;
  const { status, gap } = document.querySelector("#status").dataset;
  const seconds = status === "running" ? Math.min(gap / 2, IDLE_POLL_SECONDS) : IDLE_POLL_SECONDS;
  nextPoll = Date.now() + 1000 * seconds;
  // A frame that is still there has not answered, because the file is gone or slow to load.
  if (frame) showSilence();
  if (frame && !frame.dataset.loaded) return;
  if (!(await mayHaveChanged())) return showSilence();
  frame?.remove();
  frame = element("iframe", { name: "raytrain-refresh", hidden: "", src: location.href.split("#")[0] });
  frame.addEventListener("load", ({ target }) => (target.dataset.loaded = true));
  document.body.append(frame);
}

addEventListener("message", ({ source, data }) => {
  if (!frame || source !== frame.contentWindow) return;
  frame.remove();
  frame = null;
  if (data.main === latestMain) return showSilence();
  const status = document.querySelector("#status").dataset.status;
  latestMain = data.main;
  document.title = data.title;
  morph(document.querySelector("main"), new DOMParser().parseFromString(data.main, "text/html").querySelector("main"));
  if (status !== document.querySelector("#status").dataset.status) {
    document.querySelector("#resume")?.toggleAttribute("open", status === "running");
  }
  show();
});

// A reload keeps the table's page, and a new visit turns to the trial that the address names.
const isNewVisit = !history.state;
show();
if (chosen && isNewVisit) choose(chosen);
nextPoll = Date.now() + 2000;
setInterval(poll, 1000);
