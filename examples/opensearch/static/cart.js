const button = document.querySelector("#add");

button.addEventListener("click", () => {
  goalstream.convert(button.dataset.id, { action: "add_to_cart", value: Number(button.dataset.price) });
  button.textContent = "Added";
  button.disabled = true;
});
