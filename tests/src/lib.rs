//! Real servers, faults and the delivery checker for end-to-end tests.
