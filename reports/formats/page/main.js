{
  const main = document.querySelector("main");
  const run = dataOf("run");
  main.replaceChildren();
  if (run) runPage(main, run);
  else comparisonPage(main, dataOf("comparison"));
}
