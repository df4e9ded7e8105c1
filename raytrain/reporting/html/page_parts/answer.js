// This copy of the page was loaded by refresh.js. It hands over its content, and stops before Plotly is read.
if (window.name === "raytrain-refresh") {
  const content = { title: document.title, main: document.querySelector("main").outerHTML };
  parent.postMessage(content, location.protocol === "file:" ? "*" : location.origin);
  window.stop();
}
