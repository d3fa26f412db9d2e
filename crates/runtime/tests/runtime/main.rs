mod allocations;
mod api;
mod manual;
