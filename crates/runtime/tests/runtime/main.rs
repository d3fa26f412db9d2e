mod allocations;
mod api;
mod builtin_sort;
mod layers;
mod manual;
