// In the hidden frame of refresh.js, the page only hands over its content, and stops before Plotly is parsed.
if (window.name === "raytrain-refresh") {
  const content = { title: document.title, main: document.querySelector("main").outerHTML };
  parent.postMessage(content, location.protocol === "file:" ? "*" : location.origin);
  window.stop();
}
